"""What the two sides would do differently if each were left to its defaults."""

from ..generation_config import RULE_KEYS
from .question import Question
from .reference_side import ReferenceRun

# Keys of a generation config that both sides read alike, or that change no token.
_SHARED_KEYS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "use_cache"),
    *("repetition_penalty", "max_new_tokens", "transformers_version", "output_attentions", "output_hidden_states"),
}


def differing_defaults(reference: ReferenceRun, question: Question) -> list[str]:
    own, lines = reference.facts["generation_config"], list(reference.facts["habits"])
    if question.video:
        lines.append("Frames: each loader picks and decodes its own. Here both got those that Vergence picked.")
    elif question.pictures:
        lines.append(
            "Files: transformers' loader drops transparency and clips 16-bit levels. Here both got our picture."
        )
    if question.sound and question.sound["dither"]:
        lines.append("Dither: its own code draws new noise each time. Here both got Vergence's, from a fixed seed.")
    for key, value in own.items():
        if key in RULE_KEYS and value:
            lines.append(f"{key} = {value}: both sides take it from the checkpoint. Here neither did.")
        elif key not in _SHARED_KEYS and not key.startswith("_") and value is not None:
            lines.append(
                f"{key} = {value}: transformers takes it from the checkpoint; Vergence does not. Here neither did."
            )
    if own.get("do_sample"):
        lines.append("Sampling: the checkpoint samples, and the two sides draw different noise. Here both were greedy.")
    if question.repetition_penalty != 1:
        reach = "the prompt and the reply" if question.penalises_prompt else "the reply alone, as the model's code does"
        lines.append(
            f"repetition_penalty = {question.repetition_penalty:g}: engines differ on whether it covers the prompt. "
            f"Here it was applied to {reach}."
        )
    ends = own.get("eos_token_id")
    extra = sorted(set(question.stop_ids) - set(ends if isinstance(ends, list) else [ends]))
    if extra and not reference.own_code:  # which names its own
        lines.append(
            f"Stop tokens: transformers would write past {extra}, the template's end of turn. Here it stopped."
        )
    return lines
