"""Finds what the assistant says in a rendered conversation, up to the token that ends each turn.

A turn starts where the generation prompt for it ends. Most templates render the start of a
conversation as a prefix of the whole, and the prefixes then give each turn's bounds. A template may
instead rewrite earlier turns, as Qwen3's drops their thinking. The other speakers' messages then
get probes, which are words that show where each has landed.
"""

import functools
import re
from typing import Any, NoReturn

from chat_sandbox import (
    GENERATION_BEGINS,
    GENERATION_ENDS,
    Message,
    RefusalError,
    Template,
    TemplateError,
)

Span = tuple[int, int]
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,30}\]"
PROBE = re.compile(r"(Weft7f3a(?:Before|After)\d+x)")
GENERATION_MARK = re.compile(f"({GENERATION_BEGINS}|{GENERATION_ENDS})")


def before(index: int) -> str:
    return f"Weft7f3aBefore{index}x"


def after(index: int) -> str:
    return f"Weft7f3aAfter{index}x"


def take_out(pattern: re.Pattern[str], text: str) -> tuple[str, list[tuple[str, int]]]:
    """Returns the text without the pattern's matches, and where in it each of them stood."""
    parts = pattern.split(text)
    places, size = [], 0
    for plain, match in zip(parts[::2], parts[1::2], strict=False):
        size += len(plain)
        places.append((match, size))
    return "".join(parts[::2]), places


class Style:
    """How a template begins and ends the assistant's turns, learned from a plain conversation."""

    def __init__(self, template: Template, added_tokens: list[str]) -> None:
        self.template = template
        others = [token for token in added_tokens if token.strip() and not re.fullmatch(TAG, token)]
        self.token = re.compile("|".join([*map(re.escape, sorted(others, key=len)[::-1]), TAG]))
        self.atom = re.compile(rf"{self.token.pattern}|\w+|.", re.DOTALL)
        self.endings: list[str] = []  # The last is that of a conversation's final turn.
        self.trailer = ""  # What follows the ending of the final turn.
        self.header = ""
        roles = ("user", "assistant") * 2
        plain = [{"role": role, "content": before(n)} for n, role in enumerate(roles)]
        try:
            parts = PROBE.split(template.render(plain, {}))
            asked = template.render(plain[:1], {}).partition(before(0))[2]
            prompted = template.render(plain[:1], {}, prompts=True).partition(before(0))[2]
        except TemplateError:
            return
        if parts[1::2] != [before(n) for n in range(4)]:
            return
        opening, middle, final = parts[2], parts[4], parts[8]
        self.header = opening[self.shared(asked, opening) : self.shared(prompted, opening)]
        self.endings = self.endings_of(middle, final, always_prompts=asked == prompted)
        if self.endings:
            self.trailer = final.partition(self.endings[-1])[2]

    def endings_of(self, middle: str, final: str, always_prompts: bool) -> list[str]:
        """Takes what follows the assistant's words before a user's turn, and at the very end."""
        common = middle[: self.shared(middle, final)]
        tokens = self.token.findall(common)
        eos = str(self.template.variables.get("eos_token"))
        if tokens:
            # The first Llama 3 templates begin another turn even after the last.
            return [eos if eos in tokens else tokens[0 if always_prompts else -1]]
        if common.strip():
            return [common.strip()]
        # gpt-oss ends the last turn with another token, and GLM ends a turn by starting the next.
        firsts = (self.token.match(text.lstrip()) for text in (middle, final))
        return [first[0] for first in firsts if first]

    def shared(self, one: str, other: str) -> int:
        """The length of the common prefix, in whole words and tokens."""
        size = 0
        for mine, theirs in zip(self.atom.finditer(one), self.atom.finditer(other), strict=False):
            if mine[0] != theirs[0]:
                break
            size = mine.end()
        return size


class Conversation:
    def __init__(self, style: Style, messages: list[Message], settings: dict[str, Any]) -> None:
        self.style, self.settings = style, settings
        self.messages, self.text = self.first_that_renders(messages)

    def first_that_renders(self, messages: list[Message]) -> tuple[list[Message], str]:
        """Parquet cannot tell an absent content from a null, and templates need either."""
        if any("content" not in message for message in messages):
            nulls = [{"content": None} | message for message in messages]
            for attempt in (messages, nulls):
                try:
                    return attempt, self.render(attempt)
                except TemplateError:
                    continue
            messages = [{"content": ""} | message for message in messages]
        return messages, self.render(messages)

    def render(self, messages: list[Message], prompts: bool = False) -> str:
        return self.style.template.render(messages, self.settings, prompts)

    def prompt(self, messages: list[Message]) -> str:
        """The text that the assistant's next turn continues."""
        if messages and self.style.template.has_generation_prompt:
            return self.render(messages, prompts=True)
        answered = self.render([*messages, {"role": "assistant", "content": GENERATION_BEGINS}])
        return answered.partition(GENERATION_BEGINS)[0].rstrip(" ")

    def spans(self, wanted: list[int]) -> list[Span]:
        """The spans of the assistant's messages with these indices."""
        turns = [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]
        marked = self.marked_turns() if self.style.template.has_marks else []
        if marked and wanted == turns:
            return [span for turn in marked for span in turn]
        if len(marked) == len(turns):
            return [span for index in wanted for span in marked[turns.index(index)]]
        return [self.span_of(index) for index in wanted]

    def marked_turns(self) -> list[list[Span]]:
        shown = self.style.template.render(self.messages, self.settings, shows_marks=True)
        text, marks = take_out(GENERATION_MARK, shown)
        if text != self.text or [m for m, _ in marks] != [GENERATION_BEGINS, GENERATION_ENDS] * (
            len(marks) // 2
        ):
            return []
        turns: list[list[Span]] = []
        is_open, covered = False, 0
        for (_, start), (_, bound) in zip(marks[::2], marks[1::2], strict=True):
            # An empty mark takes the ending after it, which must be the assistant's, and only once.
            if start < covered or (start == bound and not self.follows_header(start)):
                continue
            if text.startswith(self.style.header, start, bound):
                start += len(self.style.header)
            end = self.last_ending(start, bound, self.style.endings)
            if end is None or text[end:bound].strip() not in ("", self.style.trailer.strip()):
                end = self.next_ending(bound)
            if not is_open:
                turns.append([])
            covered = end or bound
            turns[-1].append((start, covered))
            is_open = end is None and bool(self.style.endings)
        return turns

    def follows_header(self, at: int) -> bool:
        """Whether no turn has ended since the assistant's latest header."""
        header = self.text.rfind(self.style.header, 0, at)
        opened = header + len(self.style.header)
        return header >= 0 and self.last_ending(opened, at, self.style.endings) is None

    def span_of(self, index: int) -> Span:
        start, endings = self.start_of(index), self.style.endings
        is_last = index + 1 == len(self.messages)
        so_far = self.text if is_last else self.render(self.messages[: index + 1])
        if "tool_calls" in self.messages[index]:
            # A call may have an ending of its own, as gpt-oss's <|call|>.
            turn = so_far.removesuffix(self.style.trailer).rstrip()
            tokens = self.style.token.findall(turn[-100:])
            endings = endings + [token for token in tokens[-1:] if turn.endswith(token)]
        if self.text.startswith(so_far):
            bound = len(so_far)
            if start > bound:
                self.refuse(index)
            return start, self.last_ending(start, bound, endings) or self.next_ending(
                bound
            ) or bound
        if self.messages[index + 1]["role"] == "assistant":
            bound = self.start_of(index + 1)
        else:
            bound = self.place_of(before(index + 1), index)
        return start, self.last_ending(start, bound, endings) or self.refuse(index)

    def start_of(self, index: int) -> int:
        prompt = self.prompt(self.messages[:index])
        if self.text.startswith(prompt):
            return len(prompt)
        anchor = self.place_of(after(index - 1), index)
        _, probe, lead = self.prompt(self.probed[:index]).rpartition(after(index - 1))
        size = self.style.shared(lead, self.text[anchor : anchor + len(lead) + 100])
        # The prompt may open the thinking that the template drops from this turn, but no more.
        rest = lead[size:].lstrip()
        if not probe or (rest and not self.style.token.match(rest)):
            self.refuse(index)
        # DeepSeek leaves a bare </think> in its place, which the model never writes there.
        closing = rest.rstrip().replace("<", "</", 1)
        return anchor + size + (len(closing) if self.text.startswith(closing, anchor + size) else 0)

    def last_ending(self, start: int, bound: int, endings: list[str]) -> int | None:
        found = [(self.text.rfind(ending, start, bound), ending) for ending in endings]
        return max((at + len(ending) for at, ending in found if at >= 0), default=None)

    def next_ending(self, at: int) -> int | None:
        """Where the ending that follows at once ends, if one does."""
        rest = self.text[at : at + 200]
        at += len(rest) - len(rest.lstrip())
        ends = (at + len(end) for end in self.style.endings if self.text.startswith(end, at))
        return next(ends, None)

    @functools.cached_property
    def probed(self) -> list[Message]:
        """Probes stand inside the white space at a message's ends, which templates may trim."""
        messages = list(self.messages)
        for index, message in enumerate(messages):
            content = message.get("content")
            if message["role"] != "assistant" and isinstance(content, str):
                end = len(content.rstrip())
                start = end - len(content.strip())
                inner = before(index) + content[start:end] + after(index)
                messages[index] = message | {"content": content[:start] + inner + content[end:]}
        return messages

    @functools.cached_property
    def places(self) -> list[tuple[str, int]]:
        text, places = take_out(PROBE, self.render(self.probed))
        return places if text == self.text else []

    def place_of(self, probe: str, index: int) -> int:
        places = [place for found, place in self.places if found == probe]
        return places[0] if len(places) == 1 else self.refuse(index)

    def refuse(self, index: int) -> NoReturn:
        raise RefusalError(
            "the chat template rewrites the conversation so that weft cannot tell where the "
            f"assistant's message {index + 1} begins and ends. Give data.chat-template a copy with "
            "{% generation %} marks, or set data.score = all."
        )
