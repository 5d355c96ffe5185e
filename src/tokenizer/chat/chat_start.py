"""Runs with `python -c`. It takes a search path, and then each module's name and source."""

import sys

# The current folder may be a stranger's model, with a json.py of its own.
sys.path[:] = [folder for folder in sys.argv[1].split(":") + sys.path if folder not in ("", ".")]


def start() -> None:
    try:
        version = __import__("jinja2").__version__
    except ImportError:
        version = "0"
    # Templates can escape the sandbox of older versions.
    numbers = [int(part) for part in version.split(".") if part.isdigit()]
    if numbers < [3, 1, 6] or sys.version_info[:2] < (3, 10):
        sys.exit(1)
    for name, source in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        module = sys.modules[name] = type(sys)(name)
        exec(compile(source, name, "exec"), module.__dict__)
    sys.modules["chat_worker"].main()


start()
