"""Chat templates that yield each family's prompt format."""

_QWEN_BODY = r"""{%- macro body(message) -%}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
"""

_QWEN_TURNS = r"""{%- for turn in messages -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn) ~ '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
"""

_DEFAULT_SYSTEM_TURN = r"""{%- if messages[0].role != 'system' -%}
  {{- '<|im_start|>system\nAnswer briefly.<|im_end|>\n' -}}
{%- endif -%}
"""

# Only a closing assistant turn keeps its reasoning, so a later prompt does not continue an earlier sequence.
_THINKING_TURNS = r"""{%- for turn in messages -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' -}}
  {%- if turn.role == 'assistant' -%}
    {%- set pieces = body(turn).split('</think>') -%}
    {%- if loop.last -%}
      {%- set thought = pieces[0].replace('<think>', '').strip('\n') if pieces | length > 1 else '' -%}
      {{- '<think>\n' ~ thought ~ '\n</think>\n\n' -}}
    {%- endif -%}
    {{- pieces[-1].lstrip('\n') -}}
  {%- else -%}
    {{- body(turn) -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n<think>\n' if add_generation_prompt else '' -}}
"""

QWEN2_5 = _QWEN_BODY + _DEFAULT_SYSTEM_TURN + _QWEN_TURNS
QWEN3 = _QWEN_BODY + _QWEN_TURNS
QWEN3_THINKING = _QWEN_BODY + _THINKING_TURNS

# Qwen2.5-VL's tokenizer carries a template without images, which must lose to the processor's template.
TEXT_ONLY = r"{% for turn in messages %}{{ turn.role ~ ': ' ~ turn.content ~ '\n' }}{% endfor %}"

# The generation prompt stops before the space, which therefore belongs to the answer.
SMOLVLM = r"""{{- '<|im_start|>' -}}
{%- for turn in messages -%}
  {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
  {{- turn.role | capitalize -}}
  {{- ':' if parts[0].type == 'image' else ': ' -}}
  {%- for part in parts -%}
    {{- '<image>' if part.type == 'image' else part.text -}}
  {%- endfor -%}
  {{- '<end_of_utterance>\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt else '' -}}
"""

GEMMA4 = r"""{{- bos_token -}}
{{- '<|turn>system\n<|think|>\n<turn|>\n' if enable_thinking else '' -}}
{%- for turn in messages -%}
  {{- '<|turn>' ~ turn.role.replace('assistant', 'model') ~ '\n' -}}
  {%- if loop.last and turn.reasoning_content -%}
    {{- '<|channel>thought\n' ~ turn.reasoning_content ~ '\n<channel|>' -}}
  {%- endif -%}
  {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
  {%- for part in parts -%}
    {{- '<|image|>' if part.type == 'image' else part.text | trim -}}
  {%- endfor -%}
  {{- '<turn|>\n' -}}
{%- endfor -%}
{{- '<|turn>model\n' if add_generation_prompt else '' -}}
"""

# A finished turn lacks the empty thought, so no later prompt continues an earlier sequence.
GEMMA4_WITH_EMPTY_THOUGHT = (
    GEMMA4 + r"{{- '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking else '' -}}"
)

# No token ends a turn, and an answer starts with its reasoning, which may be empty.
GLM = r"""{{- '[gMASK]<sop>' -}}
{%- for turn in messages -%}
  {{- '<|' ~ turn.role ~ '|>' -}}
  {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
  {{- '<think></think>' if turn.role == 'assistant' and '</think>' not in parts[0].text else '' -}}
  {%- for part in parts -%}
    {{- '<|begin_of_image|><|image|><|end_of_image|>' if part.type == 'image' else part.text -}}
  {%- endfor -%}
{%- endfor -%}
{{- '<|assistant|><think>' if add_generation_prompt else '' -}}
"""
