"""Renders a chat template as transformers does, within limits. A template is a stranger's program.

Jinja's sandbox keeps it from Python's internals. The limits of this process bound its time and
memory, and leave it unable to open a file or a socket.
"""

import datetime
import importlib
import json
import os
import random
import resource
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

CPU_SECONDS = 5
MEMORY_BYTES = 1 << 30
OUTPUT_CHARACTERS = 1 << 24
GENERATION_BEGINS, GENERATION_ENDS = "Weft7f3aBegins", "Weft7f3aEnds"
# Jinja and Python import these on first use, when no file can be opened any more.
LATE_IMPORTS = (
    "encodings.unicode_escape",
    "html",
    "jinja2.constants",
    "jinja2.debug",
    "pprint",
    "unicodedata",
)

Message = dict[str, Any]


class RefusalError(Exception):
    """Its text is the cause and the cure, for weft to print after the row's place."""


class TemplateError(RefusalError):
    """The template raised an error for this conversation."""


def confine() -> None:
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.closerange(3, 1 << 16)
    for limit, most in (
        (resource.RLIMIT_AS, MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NOFILE, 0),
        (resource.RLIMIT_NPROC, 0),
    ):
        allowed = resource.getrlimit(limit)[1]
        lower = most if allowed == resource.RLIM_INFINITY else min(most, allowed)
        resource.setrlimit(limit, (lower, lower))


def within_limits(work: Callable[[], Any]) -> Any:
    """SIGPROF ends the process even inside one long multiplication, and weft names the cause."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return work()
    except RefusalError:
        raise
    except MemoryError:
        raise RefusalError("the chat template needs more than 1 GiB of memory.") from None
    except Exception as error:
        line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise TemplateError(
            f"the chat template failed{line}: {str(error)[:300].rstrip('.')}. "
            "Mend the row, or name another template in data.chat-template."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class GenerationTag(jinja2.ext.Extension):
    """{% generation %} surrounds what the assistant says."""

    tags = {"generation"}  # noqa: RUF012
    shows_marks = False

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("enclose"), [], [], body, lineno=line)

    def enclose(self, caller: Callable[[], str]) -> str:
        return GENERATION_BEGINS + caller() + GENERATION_ENDS if self.shows_marks else caller()


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, source: str, variables: dict[str, Any], date: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = to_json
        environment.globals["raise_exception"] = raise_exception
        midnight = datetime.datetime.fromisoformat(date)
        environment.globals["strftime_now"] = lambda format: midnight.strftime(format)
        self.tag: Any = environment.extensions[GenerationTag.identifier]
        self.variables = {"tools": None, "documents": None} | variables
        self.compiled = within_limits(lambda: environment.from_string(source))
        words = within_limits(
            lambda: {word for _, kind, word in environment.lex(source) if kind == "name"}
        )
        self.has_marks = "endgeneration" in words
        self.has_generation_prompt = "add_generation_prompt" in words
        self.draws = bool(words & {"random", "lipsum"})

    def render(
        self,
        messages: list[Message],
        settings: dict[str, Any],
        prompts: bool = False,
        shows_marks: bool = False,
    ) -> str:
        context = self.variables | settings
        context |= {"messages": messages, "add_generation_prompt": prompts}
        self.tag.shows_marks = shows_marks
        if self.draws:
            random.seed(0)

        def collect() -> str:
            parts, size = [], 0
            for part in self.compiled.generate(context):
                parts.append(part)
                size += len(part)
                if size > OUTPUT_CHARACTERS:
                    raise RefusalError(
                        f"the chat template wrote more than {OUTPUT_CHARACTERS:,} characters."
                    )
            return "".join(parts)

        return str(within_limits(collect))
