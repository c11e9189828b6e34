"""A model's chat template, rendered by transformers on a fixed date."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from circuitaudit.errors import AuditError

# Some templates write today's date, which would change the prompts overnight. This is the date
# that Llama 3's templates fall back on.
DATE = datetime(2024, 7, 26)
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyY", "-d", "-m")]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    @property
    def writes_date(self) -> bool:
        return self.mentions("strftime_now")

    def mentions(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        """Up to the start of the reply. A last message by the assistant is left open."""
        from transformers.utils.chat_template_utils import render_jinja_template

        has_prefill = messages[-1]["role"] == "assistant"
        settings = {
            **self.special_tokens,
            **options,
            "chat_template": _fixed_clock() + self.source if self.writes_date else self.source,
            "add_generation_prompt": not has_prefill,
            "continue_final_message": has_prefill,
        }
        try:
            [text], _ = render_jinja_template([messages], **settings)
        except Exception as error:  # a template is a program, and may raise anything
            if "continue_final_message" in str(error):
                raise AuditError(
                    "the model's chat template drops or changes the prefill. Remove it, or render "
                    "the prompts yourself and leave `chat` out."
                ) from None
            raise AuditError(
                f"the model's chat template refuses these messages ({error!s:.200}). Change them; "
                "if it has no system role, move that text into the user's turn."
            ) from None
        return str(text)


def _fixed_clock() -> str:
    """A Jinja macro that hides the `strftime_now` of transformers."""
    filters = "".join(f"|replace('{code}', '{DATE.strftime(code)}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
