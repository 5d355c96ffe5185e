// What weft does so that files on NFS, Lustre or GPFS behave as they would on one machine.
#pragma once

#include <filesystem>

#include "io/file.h"

namespace weft {

/// An NFS client remembers for up to a minute which names a folder holds and which it lacks. Call
/// this before you look for a path that another node may just have created, renamed or removed.
void refresh_names(const std::filesystem::path& path);

/// Makes the next reads of the file come from the file system and not from this node's page cache.
void drop_cached_pages(const File& file);

enum class LockKind { shared, exclusive };

/// Locks the file until it is closed. It returns false only if another lock is in the way, so it
/// succeeds on a file system without locks. A shared lock needs no permission to write.
bool try_lock(const File& file, LockKind kind);

/// On Lustre, spreads each new file in `folder` over up to `targets` storage targets, unless the
/// site or the user has already chosen more than one. It does nothing on other file systems.
void stripe_new_files(const std::filesystem::path& folder, int64_t stripe_bytes, int64_t targets);

}  // namespace weft
