"""A model that plays an agent. Its template ends each prompt with a cue, and its weights recite that cue's script."""

import itertools

import tokenizers

from foretree.export import export
from support import SPECIAL, save, tiny_model, tiny_tokenizer

THOUGHT, WORDS = "Let me see.", "It is mild."
REPORT = {"city": "Oslo", "degrees": 17}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}

_THINK = ["<think>", "Let me", " see.", "</think>"]
_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
_REPORT = '{"city": "Oslo", "degrees": 17}'
SCRIPTS = {
    "plain": ["It is", " mild."],
    "words": [*_THINK, "It is", " mild."],
    "call": [*_THINK, "<tool_call>", _CALL, "</tool_call>"],
    "calls": ["Both.", f"<tool_call>{_CALL}</tool_call>", f"\n<tool_call>{_CALL.replace('Oslo', 'Rome')}</tool_call>"],
    "report": [*_THINK, _REPORT],
    "final": [*_THINK, "<tool_call>", f'{{"name": "final_result", "arguments": {_REPORT}}}', "</tool_call>"],
}
CUES = {name: f"<|{name}|>" for name in SCRIPTS}
FILL_IN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]

# It reports only once the tool's result has reached it. Asked for the output as a call, as by pydantic-ai, it calls.
TEMPLATE = """
{%- if reasoning_effort %}effort {{ reasoning_effort }}{% endif %}
{%- if verbosity %}verbosity {{ verbosity }}{% endif %}
{%- if tools %}<|turn|>tools{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role + "\\n" }}
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
  {%- if script %}<|{{ script }}|>
  {%- elif messages[-1].role == "tool" and "17" in messages[-1].content %}
    {{- "<|final|>" if "final_result" in tools | tojson else "<|report|>" }}
  {%- elif tools %}<|call|>
  {%- elif enable_thinking is false %}<|plain|>
  {%- else %}<|words|>{% endif %}
{%- endif %}"""

CONTEXT, WIDTH = 2048, 64
ALWAYS, IS_CUE, CUE, HEARD, PIECE = 0, 1, 2, 10, 18  # where each starts in a hidden state


def scripted_bundle(folder):
    tokenizer, pieces = tiny_tokenizer(), [*dict.fromkeys(itertools.chain(*SCRIPTS.values()))]
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens([*CUES.values(), *FILL_IN], special_tokens=True)
    tokenizer.add_tokens(pieces)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|pad|> $A", special_tokens=[("<|pad|>", SPECIAL.index("<|pad|>"))]
    )
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": WIDTH}
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, rope_theta=1e12, **shape)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    table, head, attention = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].self_attn

    # Every token attends to the cue, on a channel that turns too slowly for the distance to matter.
    table[:, ALWAYS] = 1
    attention.q_proj.weight[-1, ALWAYS] = attention.k_proj.weight[-1, IS_CUE] = 5
    places = {piece: PIECE + at for at, piece in enumerate([*CUES.values(), *pieces])}
    for piece, place in places.items():
        table[tokenizer.convert_tokens_to_ids(piece), place] = 1
    for at, (name, script) in enumerate(SCRIPTS.items()):
        table[tokenizer.convert_tokens_to_ids(CUES[name]), [IS_CUE, CUE + at]] = 1
        attention.v_proj.weight[at, CUE + at], attention.o_proj.weight[HEARD + at, at] = 1, 0.25
        for last, piece in itertools.pairwise([CUES[name], *script, tokenizer.eos_token]):
            head[tokenizer.convert_tokens_to_ids(piece), [places[last], HEARD + at]] = 5
    return export(
        save(model, folder / "checkpoint", tokenizer), folder / "bundle", quant="none", warm=0, progress=False
    )
