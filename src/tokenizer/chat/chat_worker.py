"""The child process of tokenizer/chat_template.cpp, which sends a setup and then one row at a time.

Each request is JSON. An answer is "+", byte offsets, a newline and a text, or "-" and a refusal.
"""

import itertools
import json
import sys
from typing import Any

from chat_messages import pair_of, settings_of, turns_of, with_system
from chat_sandbox import RefusalError, Template, confine
from chat_turns import Conversation, Style

Answer = tuple[list[int], str]


class Worker:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.score = setup["score"]
        self.styles = {
            name: Style(Template(source, setup["variables"], setup["date"]), setup["added_tokens"])
            for name, source in setup["templates"].items()
        }

    def answer(self, row: dict[str, Any]) -> Answer:
        settings = settings_of(row)
        has_own = settings["tools"] and "tool_use" in self.styles
        style = self.styles["tool_use" if has_own else "default"]
        if row["request"] == "pair":
            prompt, *sides = pair_of(row)
            both = [Conversation(style, prompt + side, settings) for side in sides]
            start = both[0].render(both[0].messages[: len(prompt)], prompts=True)
            return joined([start, both[0].text, both[1].text])
        prompt = with_system(row, turns_of(row, "prompt", "user"))
        if row["request"] == "prompt":
            return joined([style.template.render(prompt, settings, True), *style.endings[-1:]])
        if "prompt" in row:
            messages = prompt + turns_of(row, "completion", "assistant")
        else:
            prompt, messages = [], with_system(row, turns_of(row, "messages"))
        if not messages:
            raise RefusalError("the conversation has no messages. Remove the row.")
        return self.scored(Conversation(style, messages, settings), len(prompt))

    def scored(self, conversation: Conversation, first: int) -> Answer:
        """The offsets are the start and the end of each scored span."""
        if self.score == "all":
            return [0, len(conversation.text)], conversation.text
        turns = [
            index
            for index, message in enumerate(conversation.messages)
            if index >= first and message["role"] == "assistant" and message.get("weight") != 0
        ]
        spans = conversation.spans(turns[-1:] if self.score == "last" else turns) if turns else []
        return [offset for span in spans if span[0] < span[1] for offset in span], conversation.text


def joined(texts: list[str]) -> Answer:
    """The offsets are where each text ends."""
    return list(itertools.accumulate(map(len, texts))), "".join(texts)


def encoded(answer: Answer) -> bytes:
    offsets, text = answer
    if offsets != sorted(offsets):
        raise RefusalError("the chat template reorders the turns. Set data.score = all.")
    if not text.isascii():
        sizes = (len(text[start:end].encode()) for start, end in itertools.pairwise([0, *offsets]))
        offsets = list(itertools.accumulate(sizes))
    return f"+{' '.join(map(str, offsets))}\n{text}".encode()


def main() -> None:
    confine()
    worker = None
    while size := sys.stdin.buffer.read(8):
        try:
            request = json.loads(sys.stdin.buffer.read(int.from_bytes(size, "little")))
            if worker is None:
                worker, answer = Worker(request), b"+\n"
            else:
                answer = encoded(worker.answer(request))
        except RefusalError as error:
            answer = f"-{error}".encode(errors="replace")
        except UnicodeEncodeError:
            answer = b"-the conversation has half a surrogate pair. Mend or remove the row."
        except (ValueError, RecursionError, MemoryError) as error:
            answer = f"-not valid JSON, or nested too deeply or too long: {error}".encode()
        sys.stdout.buffer.write(len(answer).to_bytes(8, "little") + answer)
        sys.stdout.buffer.flush()
