"""Tiny models with chat templates of each kind, and a way to make one write a given reply."""

import json

import numpy as np

from foretree.export import export
from foretree.runtime.sampling.sampler import Sampler
from support import save, tiny_model, tiny_tokenizer

CONTEXT = 2048
SPECIAL_TAGS = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|channel>"]
SPECIAL_TAGS += ["<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call_start|>", "<|tool_call_end|>"]
SPECIAL_TAGS += ["<|tool_call|>", "<|/tool_call|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
PLAIN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "</arg_value>"]

_EACH = "{% for key, value in call.arguments.items() %}"
_COMMA = "{{ ',' if not loop.last }}{% endfor %}"
CALLS = {
    "json": "<tool_call>\n{{ call | tojson }}\n</tool_call>",
    "qwen": "<tool_call>\n<function={{ call.name }}>\n"
    + _EACH
    + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "glm": "<tool_call>{{ call.name }}"
    + _EACH
    + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
    "llama": '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
    "function": "<function={{ call.name }}>{{ call.arguments | tojson }}</function>",
    "nemo": "[TOOL_CALLS][{{ call | tojson }}]",
    "mistral": "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "phi": "<|tool_call|>[{{ call | tojson }}]<|/tool_call|>",
    "gemma": "<|tool_call>call:{{ call.name }}{{ '{' }}"
    + _EACH
    + '{{ key }}:<|"|>{{ value }}<|"|>'
    + _COMMA
    + "}<tool_call|>",
    "lfm": "<|tool_call_start|>[{{ call.name }}("
    + _EACH
    + "{{ key }}={{ value | tojson }}"
    + _COMMA
    + ")]<|tool_call_end|>",
}


def template_with(call, first=""):
    return (
        first + "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
        "{% for each in message.tool_calls or [] %}{% set call = each.function %}" + call + "{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
    )


def export_chatter(folder, with_tags):
    """Its default template knows no tools; the others are named as in CALLS."""
    tokenizer = tiny_tokenizer()
    named = {name: template_with(call) for name, call in CALLS.items()}
    tokenizer.chat_template = named | {"default": tokenizer.chat_template}
    if with_tags:
        tokenizer.add_tokens(SPECIAL_TAGS, special_tokens=True)
        tokenizer.add_tokens(PLAIN_TAGS)
    model = tiny_model(vocab_size=320, max_position_embeddings=CONTEXT)
    settings = {"quant": "int8", "warm": 0, "progress": False}
    return export(save(model, folder / "checkpoint", tokenizer), folder / "bundle", **settings)


def steer(monkeypatch, model, *replies):
    """Each request that decodes wants the next of these replies. A grammar still has the last word."""
    waiting, choose, note = [[*model.tokenize(reply), 0] for reply in replies], Sampler.choose, Sampler.note

    def steered(sampler, logits, noise):
        if not hasattr(sampler, "script"):
            sampler.script = waiting.pop(0) if waiting else [0]
        logits = np.array(logits)
        logits[sampler.script[:1]] += 1000
        return choose(sampler, logits, noise)

    def noted(sampler, token):
        script = getattr(sampler, "script", [])
        sampler.script = script[1:] if script[:1] == [token] else []
        note(sampler, token)

    monkeypatch.setattr(Sampler, "choose", steered)
    monkeypatch.setattr(Sampler, "note", noted)


def tagged(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
