"""Prints src/tokenizer/unicode_tables.h, by asking the tokenizers library about characters.

Its parts follow several versions of Unicode, and none follows the one that PCRE2 and utf8proc
happen to have. Needs Python 3.11, whose Unicode 14 is the oldest that weft's libraries know.
"""

import textwrap
import unicodedata
from collections.abc import Iterable

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
CATEGORIES = ["Lu", "Ll", "Lm", "Lo", "Mn", "Mc", "Nd", "No", "Pd", "Po", "Sm", "So"]


def ranges(characters: Iterable[str]) -> list[list[int]]:
    found: list[list[int]] = []
    for code in sorted(map(ord, characters)):
        if found and found[-1][1] == code - 1:
            found[-1][1] = code
        else:
            found.append([code, code])
    return found


def table(comment: str, kind: str, name: str, rows: list[list[int]]) -> str:
    cells = " ".join("{" + ",".join(f"0x{code:X}" for code in row) + "}," for row in sorted(rows))
    body = textwrap.fill(cells, 100, initial_indent="  ", subsequent_indent="  ")
    return f"/// {comment}\ninline constexpr {kind} {name}[] = {{\n{body}\n}};\n"


def removed_by(normalizer: normalizers.Normalizer) -> list[str]:
    return [character for character in CHARACTERS if not normalizer.normalize_str(character)]


def isolated_by(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
    return [c for c in CHARACTERS if len(splitter.pre_tokenize_str(f"a{c}a")) == 3]


def stand_ins() -> list[list[int]]:
    unassigned = "".join(c for c in CHARACTERS if unicodedata.category(c) == "Cn")
    oldest = {(unicodedata.category(c), len(c.encode())): c for c in reversed(CHARACTERS)}
    rows = []
    for category in CATEGORIES:
        newer = normalizers.Replace(Regex(rf"\P{{{category}}}+"), "").normalize_str(unassigned)
        for first, last in ranges(newer):
            rows.append([first, last, ord(oldest[category, len(chr(first).encode())])])
    return rows


def unknown_to_normal_forms() -> set[str]:
    unknown = {"\u11a7"}  # utf8proc takes it for a trailing consonant, and drops it.
    decompose = normalizers.NFKD()
    for character in CHARACTERS:
        probe = f"x\u0345{character}\u0334"
        if decompose.normalize_str(probe) != unicodedata.normalize("NFKD", probe):
            unknown |= set(character + unicodedata.normalize("NFD", character))
    return unknown


def newer_lower_case() -> list[list[int]]:
    lower = normalizers.Lowercase().normalize_str
    return [[ord(c), ord(c), ord(lower(c))] for c in CHARACTERS if lower(c) != c.lower()]


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit("Run this with Python 3.11.")
    sets = {
        "bert_controls": (
            "What BertNormalizer's clean_text removes.",
            removed_by(normalizers.BertNormalizer(True, False, False, False)),
        ),
        "bert_accents": (
            "What its strip_accents removes.",
            removed_by(normalizers.BertNormalizer(False, False, True, False)),
        ),
        "punctuation": (
            "What BertPreTokenizer isolates.",
            isolated_by(pre_tokenizers.Punctuation()),
        ),
        "digits": ("What Digits isolates.", isolated_by(pre_tokenizers.Digits(True))),
        "never_normalized": ("Left alone by NFC and its kin.", list(unknown_to_normal_forms())),
    }
    print(f"// Made by scripts/unicode_tables.py with tokenizers {tokenizers.__version__}.")
    print("#pragma once\n\nnamespace weft::unicode {\n")
    print("struct Range {\n  char32_t first, last;\n};\n")
    print("struct Mapping {\n  char32_t first, last, to;\n};\n\n// clang-format off")
    for name, (comment, characters) in sets.items():
        print(table(comment, "Range", name, ranges(characters)))
    comment = "Newer than Unicode 14, each with an old character of its category and size."
    print(table(comment, "Mapping", "stand_ins", stand_ins()))
    print(table("Newer than Unicode 14.", "Mapping", "lower_case", newer_lower_case()))
    print("// clang-format on\n\n}  // namespace weft::unicode")


if __name__ == "__main__":
    main()
