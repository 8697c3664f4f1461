"""Reduces a chat template to the text that it puts between one role and the next, by watching it render.

That holds only for some conversations. Orders of roles that the template treats otherwise are left out, and so is any
content that it acts on in a way that no step reproduces. The native runtime refuses those by name.
"""

import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import nodes

from foretree.export.text_tables.steps import ANY, END, Step, Unsupported, class_of, literal, words_of
from foretree.runtime.chat.forms import THOUGHT_FORMS
from foretree.runtime.chat.template import ChatTemplate, Conversation
from foretree.runtime.errors import ForetreeError
from foretree.runtime.text.template import parse_template

Roles = tuple[str, ...]
Pair = tuple[str, str]  # a role, or "start", and the next one, or "end"

SYSTEM, USER, ASSISTANT = ROLES = "system", "user", "assistant"
USUAL = [(*system, *[USER, ASSISTANT] * rounds, USER) for system in ([], [SYSTEM]) for rounds in range(4)]
THINKING = {"default": {}, "on": {"enable_thinking": True}, "off": {"enable_thinking": False}}
DATES = datetime(2031, 3, 1, 1, 2, 3), datetime(2032, 11, 25, 17, 48, 59)
DIRECTIVE = "\uf8f0"  # stands for the % of a date's format, among those of the text
SLOT = re.compile(r"zq(\d+)zq")
ORDINARY = "a \"b\" 'c' <d> & {{ e }} \\n 100% É 日本語\n\tf.\n\nG"
MAX_WORDS = 64  # of those that a template looks for in a content


class Probe(NamedTuple):
    content: str
    kind: str  # a pattern for all such contents
    name: str


@dataclass
class Turn:
    text: str  # before the content, as a format for strftime
    steps: list[Step] = field(default_factory=list)  # on the content
    refused: list[tuple[str, str]] = field(default_factory=list)  # patterns, each with its name


def describe_chat(template: ChatTemplate, source: str, special_texts: Sequence[str]) -> dict[str, Any]:
    """For each setting of thinking that the template knows."""
    try:
        words = list(_sought_words(parse_template(source)))
    except ForetreeError as error:
        raise Unsupported(str(error)) from error
    # The template never sees a special token's text in a content.
    words = [word for word in dict.fromkeys(words) if word and not any(own in word for own in special_texts)]
    if len(words) > MAX_WORDS:
        raise Unsupported(f"a chat template that looks for more than {MAX_WORDS} words")
    found = {}
    for name in THINKING if "enable_thinking" in source else ["default"]:
        frames = _Frames(template, THINKING[name], system_last=False)
        if (SYSTEM, USER) not in frames.turns or ("start", SYSTEM) not in frames.turns:  # as Mistral's has it
            other = _Frames(template, THINKING[name], system_last=True)
            frames = other if all(map(other.takes, USUAL)) else frames
        frames.fit_contents(words)
        if not frames.takes((USER,)):
            raise Unsupported("a chat template that does more than put text around each message")
        turns = {" ".join(pair): vars(turn) for pair, turn in frames.turns.items()}
        found[name] = {"system_last": frames.system_last, "turns": turns}
    return found


class _Frames:
    def __init__(self, template: ChatTemplate, arguments: dict[str, Any], system_last: bool) -> None:
        """With `system_last`, a leading system message goes in front of the last message."""
        self._template, self._arguments, self.system_last = template, arguments, system_last
        self.turns: dict[Pair, Turn] = {}  # the more usual first
        banned = set[Pair]()
        for roles in _orders():
            if not banned.intersection(pairs := self._pairs(roles)):
                known = self.turns
                self.turns = known | {pair: own for pair, own in self._observe(roles).items() if pair not in known}
                if not (self.takes(roles) and all(self._agrees(roles, {}, date) for date in DATES)):
                    new = [pair for pair in pairs if pair not in known]
                    banned.add(new[-1] if new else max(pairs, key=list(known).index))
                    self.turns = {pair: turn for pair, turn in known.items() if pair not in banned}

    def takes(self, roles: Roles) -> bool:
        return self.turns.keys() >= set(self._pairs(roles))

    def fit_contents(self, words: list[str]) -> None:
        """Gives each turn the steps that explain the most probes, and has it refuse the rest."""
        probes = [Probe(ORDINARY, "", ""), *_probes(words)]
        for pair, turn in list(self.turns.items()):
            if pair[1] == "end":
                continue
            places = list(self._places(pair))
            tried = [(probe, roles, {at: probe.content}) for probe in probes for roles, at in places[:1] + places[-2:]]
            cases = [(*case, self._render(*case[1:], DATES[0].strftime)) for case in tried]

            def missed(steps: list[Step], turn: Turn = turn, cases: list[Any] = cases) -> list[Probe]:
                turn.steps = steps
                return [probe for probe, roles, given, text in cases if self._ours(roles, given, DATES[0]) != text]

            failed = missed([]) and missed(min(_step_choices(words), key=lambda steps: len(missed(steps))))
            turn.refused = list(dict.fromkeys((probe.kind, probe.name) for probe in failed))
            if not places or probes[0] in failed:
                del self.turns[pair]

    def _places(self, pair: Pair) -> Iterator[tuple[Roles, int]]:
        """Conversations that have this pair, each with its message: in the usual ones, if it occurs there."""
        for orders in USUAL, _orders():
            found = [
                (roles, at)
                for roles in filter(self.takes, orders)
                for at, own in zip(self._arranged(roles), self._pairs(roles), strict=False)
                if own == pair
            ]
            if found:
                yield from found
                return

    def _arranged(self, roles: Roles) -> list[int]:
        order = list(range(len(roles)))
        return [*order[1:-1], 0, order[-1]] if self.system_last and roles[0] == SYSTEM and roles[1:] else order

    def _pairs(self, roles: Roles) -> list[Pair]:
        return list(itertools.pairwise(["start", *(roles[at] for at in self._arranged(roles)), "end"]))

    def _observe(self, roles: Roles) -> dict[Pair, Turn]:
        text = self._render(roles, {}, lambda form: form.replace("%", DIRECTIVE)) or ""
        between = SLOT.split(text.replace("%", "%%").replace(DIRECTIVE, "%"))[::2]
        return dict(zip(self._pairs(roles), map(Turn, between), strict=False))

    def _agrees(self, roles: Roles, given: dict[int, str], date: datetime) -> bool:
        return self._ours(roles, given, date) == self._render(roles, given, date.strftime)

    def _ours(self, roles: Roles, given: dict[int, str], date: datetime) -> str:
        """As native/text/chat.h renders it."""
        contents = [*(given.get(at, f"zq{at}zq") for at in self._arranged(roles)), ""]
        turns = zip(map(self.turns.__getitem__, self._pairs(roles)), contents, strict=True)
        return "".join(_dated(turn.text, date) + "".join(words_of(content, turn.steps)) for turn, content in turns)

    def _render(self, roles: Roles, given: dict[int, str], strftime: Callable[[str], str]) -> str | None:
        messages = [{"role": role, "content": given.get(at, f"zq{at}zq")} for at, role in enumerate(roles)]
        arguments = self._arguments | {"strftime_now": strftime}
        try:
            return self._template.render(Conversation(messages, None, [], arguments, ""))
        except ForetreeError:
            return None


@functools.lru_cache(maxsize=256)
def _dated(text: str, date: datetime) -> str:
    return date.strftime(text)


@functools.cache
def _orders() -> list[Roles]:
    """Of roles, the usual ones first."""
    chooser = random.Random(0)
    short = [roles for count in range(1, 5) for roles in itertools.product(ROLES, repeat=count)]
    longer = [(*chooser.choices(ROLES, k=chooser.randint(4, 7)), USER) for _ in range(30)]
    return [*USUAL, *sorted(short, key=lambda roles: roles[-1] != USER), *longer]


@functools.cache
def _space() -> str:
    return class_of(str.isspace)


def _sought_words(tree: nodes.Template) -> Iterator[str]:
    """What the template compares a text with, or hands to a method or a filter such as `split`."""
    for node in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter)):
        operands: Sequence[nodes.Node]
        if isinstance(node, nodes.Compare):
            operands = [node.expr] if node.ops[0].op in ("in", "notin") else []
        else:
            assert isinstance(node, nodes.Call | nodes.Filter)
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "get")
            operands = [] if name in ("get", "default", "join", "selectattr", "rejectattr", "map") else node.args[:1]
        for operand in operands:
            if isinstance(operand, nodes.Name):  # one that was set to a constant
                name_set = nodes.Name(operand.name, "store")
                operand = next((own.node for own in tree.find_all(nodes.Assign) if own.target == name_set), operand)
            constants = [operand] if isinstance(operand, nodes.Const) else operand.find_all(nodes.Const)
            yield from (own.value for own in constants if isinstance(own.value, str))


def _probes(words: list[str]) -> Iterator[Probe]:
    space = _space()
    for content in "", " \n":
        yield Probe(content, rf"\A{space}*+{END}", "is blank")
    for padding in " \t\u3000", "\n":
        yield Probe(f"{padding}a", rf"\A{space}", "begins with white space")
        yield Probe(f"a{padding}", f"{space}{END}", "ends with white space")
    for word in words:
        for content in f"a{word}b{word}c", f"a \n{word}\n\n b", f"{word}a", f"a{word}", word:
            if not word.isspace() or content == content.strip():
                yield Probe(content, literal(word), f"holds {word!r}")
        if not word.isspace():  # a template may trim only a content that has the word
            yield Probe(
                f" a{word}b", rf"\A{space}{ANY}*?{literal(word)}", f"holds {word!r} and begins with white space"
            )
            yield Probe(f"a{word}b ", f"{literal(word)}{ANY}*{space}{END}", f"holds {word!r} and ends with white space")
    for first, last in itertools.permutations(words, 2):
        if last.replace("/", "") == first:  # a pair of tags
            for content in f"{first}\na\n{last}", f"\n{first}\na\n{last}\n\nb\n":
                yield Probe(content, literal(last), f"holds {last!r}")


def _step_choices(words: list[str]) -> Iterator[list[Step]]:
    """Trimming either end, and dropping an earlier reply's thought. The simpler come first."""
    space = _space()
    left, right = Step("replace", rf"\A{space}++"), Step("replace", f"(?<!{space}){space}++{END}")
    closing = [literal(form.close) for form in THOUGHT_FORMS if form.close in words]
    thoughts = [Step("replace", rf"\A{ANY}*{tag}{rest}") for tag in closing for rest in ("", r"\n*", f"{space}*")]
    for thought in [[], *([step] for step in thoughts)]:
        for trims in [], [left], [right], [left, right]:
            yield trims + thought
        yield [*thought, Step("replace", r"\A\n++")]
