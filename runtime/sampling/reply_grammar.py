"""Writes the Lark grammar of a chat's reply: a free thought, calls under their tools' schemas, and the answer.

A tag is a special token where the model has one, and text where not. Text runs up to a tag by a lazy lexeme.
"""

import json
import re
from collections.abc import Collection, Mapping

from foretree.runtime.chat.forms import JSON, CallForm, ThoughtForm
from foretree.runtime.chat.notations import (
    ANNOTATIONS,
    GemmaCall,
    JsonCalls,
    NamedJson,
    Notation,
    PythonCalls,
    TaggedArguments,
    is_free_text,
)
from foretree.runtime.chat.syntax import ReplySyntax
from foretree.runtime.sampling.grammar_probe import JSON_LAYOUT
from foretree.runtime.sampling.schemas import Json, fields_of, resolve

# Some models are taught calls with no spaces, or in ASCII.
CALL_LAYOUT = JSON_LAYOUT | {
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
NULL = {"type": "null"}
DEFINITIONS = ("$defs", "definitions")
OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$schema", *DEFINITIONS, *ANNOTATIONS}
TERMINALS = r"""
TEXT: /(?s:.+)/
SPACE: /[ \n]{1,8}/
COMMA: /,[ \n]{0,8}/
COLON: /: ?/
SINGLE_QUOTED: /'([^'\\\x00-\x1f]|\\['"\\nrt])*'/
"""


def reply_grammar(
    syntax: ReplySyntax,
    answer: Json | None,
    arguments: Mapping[str, Json],
    special: Mapping[str, int],
    end_tokens: Collection[int],
) -> str:
    """`arguments` has each tool's schema, and `special` the tokens that llguidance does not match as text."""
    return _Writer(syntax, arguments, special, end_tokens).grammar(answer)


class _Writer:
    def __init__(
        self, syntax: ReplySyntax, arguments: Mapping[str, Json], special: Mapping[str, int], ends: Collection[int]
    ) -> None:
        self._syntax, self._arguments, self._special, self._ends = syntax, arguments, special, ends
        self._rules: dict[tuple[str, str], str] = {}  # names, by options and body

    def grammar(self, answer: Json | None) -> str:
        syntax = self._syntax
        begun = f"{self._thought_to_its_end(syntax.open_thought)} SPACE?" if syntax.open_thought else ""
        start = self._bound_reply(answer) if syntax.bound else self._free_reply()
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return "\n".join([f"start: {begun} {start}", *rules, TERMINALS])

    def _bound_reply(self, answer: Json | None) -> str:
        syntax, options = self._syntax, []
        if answer is not None and not syntax.must_call:
            options.append(self._json(answer, JSON_LAYOUT))
        for form in syntax.grammar_forms:
            is_closed = form.open not in self._special or form.close in self._special or not form.close.startswith("<|")
            close = f"SPACE? {self._tag(form.close)}" if form.close and is_closed else ""
            call = self._rule(f"{self._tag(form.open)} {'SPACE?' if form.open else ''} {self._calls(form)} {close}")
            options.append(f"{call} (SPACE? {call})*" if syntax.several_calls else call)
        thoughts = [] if syntax.open_thought else syntax.thoughts
        thought = _either([f"{self._tag(form.open)} {self._thought_to_its_end(form)} SPACE?" for form in thoughts])
        return f"{thought and thought + '?'} {_either(options)}"

    def _free_reply(self) -> str:
        """Words may stand anywhere. Once a call has opened, it must fit; its closing tag is among the words."""
        syntax = self._syntax
        tags = [form.open for form in syntax.thoughts] + [form.open for form in syntax.grammar_forms if form.open]
        words = self._words(tags)
        items = [f"{self._up_to(form.open, words)} {self._thought_to_its_end(form)}" for form in syntax.thoughts]
        for form in syntax.grammar_forms:
            if form.open:
                items.append(f"{self._up_to(form.open, words)} SPACE? {self._calls(form)}")
                continue
            for name in self._arguments:  # only a tool's name shows that bare JSON is a call
                before = r"/[\s\[,;]*/" if form.leading else "TEXT?"
                head = rf'{before} /\{{\s*("type":\s*"function",\s*)?"name"\s*:\s*/ {_literal(_literal(name))}'
                items.append(f"{words} {self._rule(head, '[lazy]')} {self._json_call_after_name(name)}")
        return f"{_either(items)}* {words} TEXT?"

    def _thought_to_its_end(self, form: ThoughtForm) -> str:
        return self._up_to(form.close, self._words([form.close]))

    def _words(self, tags: Collection[str]) -> str:
        """Text and special tokens, up to the last of those. None of them starts one of the tags."""
        kept_out = {self._pieces(tag)[0] for tag in tags} | set(self._ends)
        tokens = sorted(set(self._special.values()) - kept_out)
        return self._rule(f"(TEXT? <[{','.join(map(str, tokens))}]>)*") if tokens else ""

    def _up_to(self, tag: str, words: str = "") -> str:
        """Any text, after these `words`, and then the tag: as its token, or spelled out."""
        ways = [self._rule(f"TEXT? {_literal(tag)}", "[lazy]")]
        if isinstance(self._pieces(tag)[0], int):
            ways.append(f"TEXT? {self._tag(tag)}")
        return self._rule(f"{words} {_either(ways)}")

    def _calls(self, form: CallForm) -> str:
        """What stands between a form's tags. Tools that its notation cannot express are called in JSON."""
        notation = form.notation
        own = [name for name in self._arguments if isinstance(notation, JsonCalls | NamedJson) or self._is_plain(name)]
        rest = [name for name in self._arguments if name not in own]
        return _either([self._calls_of(each, names) for each, names in ((notation, own), (JSON, rest)) if names])

    def _calls_of(self, notation: Notation, names: list[str]) -> str:
        one = self._rule(_either([self._call(notation, name) for name in names]))
        if not isinstance(notation, JsonCalls | PythonCalls):
            return one
        more = f"(COMMA {one})*" if self._syntax.several_calls else ""
        return f'({one} | "[" SPACE? {one} {more} SPACE? "]")'

    def _call(self, notation: Notation, name: str) -> str:
        match notation:
            case NamedJson():
                return f"{self._tag(notation.start + name + notation.separator)} {self._object(name)}"
            case GemmaCall():
                listed = self._listed(name, notation, "COMMA")
                return f'{_literal(notation.start + name + "{")} {listed} "}}"'
            case PythonCalls():
                return f'{_literal(name + "(")} {self._listed(name, notation, "COMMA")} ")"'
            case TaggedArguments():
                start, end = self._tag(notation.start + name + notation.name_end), self._tag(notation.end)
                return f"{start} SPACE? {self._listed(name, notation, '')} {end}"
            case _:
                head = f'"{{" SPACE? {_literal(_literal("name"))} COLON {_literal(_literal(name))}'
                return f"{head} {self._json_call_after_name(name)}"

    def _json_call_after_name(self, name: str) -> str:
        key = _either([_literal(_literal(key)) for key in ("arguments", "parameters")])
        return f'COMMA {key} COLON {self._object(name)} SPACE? "}}"'

    def _listed(self, name: str, notation: Notation, separator: str) -> str:
        """A tool's arguments in the order of its schema, each at most once."""
        root = self._arguments[name]
        first = later = ""  # the rest of them: with none before, and with some
        for key, schema in reversed(root.get("properties", {}).items()):
            item = self._rule(self._argument(notation, key, schema, root))
            if key in root.get("required", []):
                first, later = self._rule(f"{item} {later}"), self._rule(f"{separator} {item} {later}")
            else:
                first = self._rule(f"{item} {later} | {first}" if first else f"({item} {later})?")
                later = self._rule(f"({separator} {item})? {later}")
        return first

    def _argument(self, notation: Notation, key: str, schema: object, root: Json) -> str:
        """Text and constants may be written as the notation has them. The parser takes JSON in all of them too."""
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        definitions = {name: root[name] for name in DEFINITIONS if name in root and "$ref" in repr(own)}
        as_json = self._json(_without_annotations(own) | definitions, CALL_LAYOUT)
        simple, is_nullable = _without_null(own, root)
        words, is_text = _choices(simple), is_free_text(simple)
        constants = ['"True" | "False"'] * (simple == {"type": "boolean"}) + ['"None" | "null"'] * is_nullable
        if isinstance(notation, TaggedArguments):
            tags = [notation.key_start + key + notation.key_end[0], *notation.key_end[1:]]
            head, pad = " SPACE? ".join(map(self._tag, tags)), '"\\n"?' if notation.own_lines else ""
            if is_text:
                return f"{head} {self._up_to(notation.value_end)} SPACE?"
            value = _either([words or as_json, *constants])
            return f"{head} {pad} {value} {pad} {self._tag(notation.value_end)} SPACE?"
        if isinstance(notation, GemmaCall):
            quote = self._tag(notation.quote)
            quoted = f"{quote} {words} {quote}" if words else f"{quote} {self._up_to(notation.quote)}"
            return f"{_literal(key + ':')} {_either([quoted if words or is_text else as_json, *constants])}"
        if is_text:
            constants.append("SINGLE_QUOTED")
        elif words and not re.search(r"['\\]", words):
            constants.append(f""" "'" {words} "'" """)
        return f"{_literal(key + '=')} {_either([as_json, *constants])}"

    def _is_plain(self, name: str) -> bool:
        """Whether the arguments are independent of each other, and have names that need no quotes."""
        root = self._arguments[name]
        properties, required = root.get("properties", {}), root.get("required", [])
        references = [str(schema["$ref"]) for _, schema in fields_of(root) if "$ref" in schema]
        return (
            root.keys() <= OF_A_PLAIN_OBJECT
            and isinstance(properties, dict)
            and isinstance(required, list)
            and (bool(properties) or root.get("additionalProperties") is False)
            and all(isinstance(key, str) and key in properties for key in required)
            and all(re.fullmatch(r"[\w.$@-]+", key) and schema is not False for key, schema in properties.items())
            and all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
        )

    def _object(self, name: str) -> str:
        return self._json(self._arguments[name], CALL_LAYOUT)

    def _json(self, schema: Json, layout: Json) -> str:
        return self._rule(f"%json {json.dumps({'x-guidance': layout} | schema)}")

    def _tag(self, text: str) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _literal(piece) for piece in self._pieces(text))

    def _pieces(self, text: str) -> list[str | int]:
        if not (inside := [token for token in self._special if token in text]):
            return [text] if text else []
        before, token, after = text.partition(max(inside, key=len))
        return [*self._pieces(before), self._special[token], *self._pieces(after)]

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"r{len(self._rules)}")


def _without_annotations(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key not in ANNOTATIONS}


def _without_null(schema: Json, root: Json) -> tuple[Json, bool]:
    """What an optional value is when it is there, as Pydantic or OpenAI write that; and whether it is optional."""
    schema, is_nullable = _without_annotations(schema), False
    members, types = schema.get("anyOf"), schema.get("type")
    if schema.keys() == {"type"} and isinstance(types, list):
        members = [{"type": each} for each in types]
    if len(schema) == 1 and isinstance(members, list) and len(members) == 2 and NULL in members:
        other = members[1 - members.index(NULL)]
        schema, is_nullable = _without_annotations(other) if isinstance(other, dict) else {}, True
    target = resolve(schema["$ref"], root) if schema.keys() == {"$ref"} else schema
    return _without_annotations(target) if isinstance(target, dict) else {}, is_nullable


def _choices(schema: object) -> str:
    """The words of an enum of strings, without quotes; or nothing."""
    if not isinstance(schema, dict) or not schema.keys() <= {"type", "enum", *ANNOTATIONS}:
        return ""
    words = schema.get("enum")
    is_simple = isinstance(words, list) and all(
        isinstance(word, str) and word and word == word.strip() for word in words
    )
    return _either(list(map(_literal, words))) if is_simple else ""  # type: ignore[arg-type]


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})" if options else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
