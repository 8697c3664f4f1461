"""Splits a reply into its thought, its words and its calls as it streams. The outcome is the same however it is cut."""

import bisect
import dataclasses
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from foretree.runtime.chat.forms import JSON, THOUGHT_FORMS, WRAPPERS, CallForm, ThoughtForm
from foretree.runtime.chat.notations import Calls, Notation
from foretree.runtime.chat.syntax import ReplySyntax
from foretree.runtime.request.results import Chunk, ToolCall
from foretree.runtime.text.stream import overlap

LOOKAHEAD = 256  # characters in which a call must show that it is one
LEAST_CUT_TAG = 3  # characters; a shorter start of a tag is more likely a word's
CALL_ENDINGS = frozenset("}])>")
_GLUE = re.compile(r"[\s,;]*")


class _Trimmed:
    """Text that may turn out to lose the whitespace at its ends."""

    def __init__(self) -> None:
        self.ready, self.held, self.has_words = "", "", False

    def add(self, text: str, trim_start: bool, hold_end: bool) -> None:
        text = self.held + text
        if not (words := text.rstrip()) and (hold_end or not self.has_words):
            self.held = text
            return
        shown, self.held = (words, text[len(words) :]) if hold_end else (text, "")
        self.ready += shown.lstrip() if trim_start and not self.has_words else shown
        self.has_words = True

    def take(self) -> str:
        ready, self.ready = self.ready, ""
        return ready


class ReplyParser:
    def __init__(self, syntax: ReplySyntax, inline_reasoning: bool, decode: Callable[[list[int]], str]) -> None:
        self._syntax, self._inline, self._decode, self._forms = syntax, inline_reasoning, decode, syntax.forms
        self._text, self._at = syntax.begun, 0  # with the special tokens that mark something
        self._unseen = [(0, len(syntax.begun))]  # spans of it that are never shown: those, and what the user began
        self._thought, self._closer = syntax.open_thought, ""
        self._reasoning, self._content, self._calls = _Trimmed(), _Trimmed(), list[ToolCall]()
        self._call_count, self._tried_to = 0, 0
        self._has_thought, self._has_markup, self._follows_call = bool(self._thought), False, False
        self._tokens: list[int] = []
        self._thought_tokens: int | None = None
        self._heads: dict[Notation, tuple[str, ...]] = {}
        self.answer = ""  # the words so far, with those that the user began
        tags = [form.open for form in THOUGHT_FORMS] + [form.open or "{" for form in self._forms]
        self._marker = re.compile(f"[{re.escape(''.join({tag[:1] for tag in tags}))}]")

    def read(self, chunk: Chunk, pieces: Iterable[str | int]) -> Chunk:
        """`pieces` are the chunk's text, with the ids of the special tokens in it."""
        for piece in pieces:
            start = len(self._text)
            self._text += piece if isinstance(piece, str) else self._decode([piece])
            if isinstance(piece, int):
                self._unseen.append((start, len(self._text)))
        self._tokens += chunk.tokens
        ending = chunk.finish_reason
        while self._at < len(self._text):
            if not (self._read_thought(self._thought, ending) if self._thought else self._read_answer(ending)):
                break
        if ending and not self._has_markup:
            self._content.ready += self._content.held
        if self._has_thought:
            chunk.stats.reasoning_tokens = self._thought_tokens or len(self._tokens)
        calls, self._calls = self._calls, []
        return dataclasses.replace(
            chunk, content=self._content.take(), reasoning=self._reasoning.take(), tool_calls=calls
        )

    @property
    def has_calls(self) -> bool:
        return self._call_count > 0

    def _read_thought(self, form: ThoughtForm, ending: str | None) -> bool:
        """Each of these two reads on a little, or returns False if it must wait for more."""
        text = self._text
        if (end := text.find(form.close, self._at)) < 0:
            unsure = overlap(text, form.close)
            self._think(len(text) - (0 if ending and unsure < LEAST_CUT_TAG else unsure))
            return False
        self._think(end)
        self._pass_tag(form.close)
        self._thought = None
        if self._thought_tokens is None and self._at > len(self._syntax.begun):
            counts = range(len(self._tokens))
            self._thought_tokens = bisect.bisect(
                counts, False, key=lambda n: form.close in self._decode(self._tokens[:n])
            )
        return True

    def _read_answer(self, ending: str | None) -> bool:
        text, is_leading = self._text, not self.answer.strip()
        if self._syntax.bound and not is_leading:
            return self._say(len(text))
        if self._follows_call:
            at = _GLUE.match(text, self._at).end()  # type: ignore[union-attr]
            if at == len(text):
                return False
        else:
            at = found.start() if (found := self._marker.search(text, self._at)) else len(text)
            if at > self._at:
                return self._say(at)
        is_unsure = False
        for tag in filter(None, [self._closer, *WRAPPERS] if self._forms else []):
            if found_tag := re.compile(r"\s*".join(map(re.escape, tag))).match(text, at):
                self._at, self._closer = found_tag.end(), "" if tag == self._closer else self._closer
                return True
            is_unsure |= self._may_become(tag, at)
        for thought in THOUGHT_FORMS if is_leading and not self._has_thought else self._syntax.thoughts:
            if text.startswith(thought.open, at):
                self._at, self._thought, self._has_thought, self._follows_call = at, thought, True, False
                self._pass_tag(thought.open)
                return True
            is_unsure |= self._may_become(thought.open, at)
        begun: list[tuple[CallForm, Notation]] = []
        for form in self._forms:
            if form.leading and not (is_leading or self._follows_call):
                continue
            for notation in [form.notation] if form.leading or not form.open else [form.notation, JSON]:
                if (starts := self._starts_call(form, notation, at)) is None:
                    is_unsure = True
                elif starts:
                    begun.append((form, notation))
        if begun:
            return self._read_call(begun, at, ending)
        if is_unsure and not ending:
            return False
        if is_unsure and self._is_cut_tag(at, ending):
            return self._skip(len(text))
        self._follows_call = False
        return self._say(at + 1)

    def _is_cut_tag(self, at: int, ending: str | None) -> bool:
        """Of an end of the text that could have become a tag or a call."""
        if self._follows_call or any(form.is_tagged and self._text.startswith(form.open, at) for form in self._forms):
            return True
        return ending != "stop" and len(self._text) - at >= LEAST_CUT_TAG and self._text[at] in "<["

    def _may_become(self, tag: str, at: int) -> bool:
        return len(self._text) - at < LOOKAHEAD and tag.startswith(_compact(self._text[at:]))

    def _starts_call(self, form: CallForm, notation: Notation, at: int) -> bool | None:
        """None if it is too early to tell."""
        text = self._text
        if not text.startswith(form.open, at):
            return None if len(text) - at < len(form.open) and form.open.startswith(text[at:]) else False
        if notation not in self._heads:
            self._heads[notation] = tuple(map(_compact, notation.heads(self._syntax.tools)))
        start, heads = at + len(form.open), self._heads[notation]
        body = _compact(text[start : start + LOOKAHEAD])
        if body.startswith(heads):
            return True
        return None if len(text) - start < LOOKAHEAD and any(head.startswith(body) for head in heads) else False

    def _read_call(self, begun: list[tuple[CallForm, Notation]], at: int, ending: str | None) -> bool:
        text = self._text
        if not ending and self._tried_to > at and CALL_ENDINGS.isdisjoint(text[self._tried_to :]):
            return False
        self._tried_to, is_whole = len(text), False
        for form, notation in begun:
            with suppress(ValueError):
                calls, end = notation.read(text, at + len(form.open), self._syntax.tools)
                if all(name in self._syntax.tools for name, _ in calls):
                    self._add(calls)
                    self._closer, self._follows_call, self._tried_to = form.close or self._closer, True, 0
                    return self._skip(end)
                is_whole = True
        if not ending:
            return False
        # It is no call. If the model finished it, its words are shown without the tags; if not, it was cut.
        form, self._follows_call = begun[0][0], False
        if not form.is_tagged:
            return self._say(at + 1) if ending == "stop" or is_whole else self._skip(len(text))
        start, closer = at + len(form.open), next(filter(None, (each.close for each, _ in begun)), "")
        end = text.find(closer, start) if closer else -1
        is_quoted = ending != "stop" and text.count('"', start, end) % 2
        if (end < 0 or is_quoted) and not is_whole:
            return self._skip(len(text))
        self._skip(start)
        self._say(len(text) if end < 0 else end)
        return self._skip(self._at + len(closer))

    def _add(self, calls: Calls) -> None:
        for name, arguments in calls:
            if self._syntax.several_calls or not self._call_count:
                self._calls.append(ToolCall(name, arguments, secrets.token_hex(5)[:9]))  # Mistral wants nine
            self._call_count += 1

    def _say(self, end: int) -> bool:
        begun = self._text[self._at : min(end, len(self._syntax.begun))]
        shown = self._show(end)
        self.answer += begun + shown
        self._content.add(shown, trim_start=self._has_markup and not begun.strip(), hold_end=bool(self._forms))
        self._content.has_words |= bool(begun.strip())
        return True

    def _think(self, end: int) -> None:
        if self._inline:
            self._content.add(self._show(end), trim_start=False, hold_end=False)
        else:
            self._reasoning.add(self._show(end), trim_start=not self._syntax.begun, hold_end=True)

    def _pass_tag(self, tag: str) -> None:
        if self._inline:
            self._think(self._at + len(tag))
        else:
            self._skip(self._at + len(tag))

    def _skip(self, end: int) -> bool:
        self._at, self._has_markup = end, True
        return True

    def _show(self, end: int) -> str:
        """Moves on to `end`, and returns what is visible on the way."""
        shown, at = "", self._at
        for first, last in self._unseen[bisect.bisect(self._unseen, at, key=lambda span: span[1]) :]:
            if first < end:
                shown, at = shown + self._text[at:first], max(at, last)
        self._at = max(self._at, end)
        return shown + self._text[at:end]


def _compact(text: str) -> str:
    return "".join(text.split())
