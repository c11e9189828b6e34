"""Renders a task's prompts as chat turns."""

from dataclasses import replace

from circuitaudit.errors import AuditError, Problems, suggest
from circuitaudit.models.chat_template import DATE, ChatTemplate
from circuitaudit.study.task import Chat
from circuitaudit.tasks.rows import Conversation, Row, Task, Text

MARK = "\ue000"  # a private-use character, which shows where a template puts the user's text
OUR_VARIABLES = ("messages", "add_generation_prompt")


def has_messages(task: Task) -> bool:
    return any(isinstance(text, Conversation) for row in task.rows for text in row.texts)


def rendered(task: Task, chat: Chat | None, template: ChatTemplate | None) -> Task:
    """With no `chat`, every text must be a list of messages."""
    if template is None:
        raise AuditError(
            "the model has no chat template. Name its instruction-tuned version, or give plain "
            "text prompts and leave `chat` out."
        )
    if task.word_indices or isinstance(task.rows[0].prompt, tuple):
        raise AuditError(
            "the task counts in tokens, which a chat template would move. Leave `chat` out, or "
            "give text prompts, with `pos_` columns for positions."
        )
    renderer = _Renderer(template, chat)
    problems = Problems()
    rows = []
    for row in task.rows:
        with problems.at(row.where):
            rows.append(renderer.row(row))
        if not rows:  # the first row's fault is most likely that of every row
            break
    problems.raise_any()
    notes = [] if chat else ["The messages are rendered by the model's chat template."]
    if template.writes_date:
        notes.append(f"The chat template's date is fixed at {DATE:%d %B %Y}.")
    return replace(task, rows=tuple(rows), is_rendered=True, assumed=(*task.assumed, *notes))


class _Renderer:
    def __init__(self, template: ChatTemplate, chat: Chat | None) -> None:
        self.template = template
        self.takes_plain_text = chat is not None
        self.chat = chat or Chat()
        for option in self.chat.options:
            if option in OUR_VARIABLES or not template.mentions(option):
                raise AuditError(
                    f"chat: the model's template has no option '{option}'. Remove it, or use one "
                    f"of the keys that every template has. {suggest(option, Chat.model_fields)}"
                )

    def row(self, row: Row) -> Row:
        conversation = self._conversation(row.prompt)
        prompt = self._render(conversation)
        counterfactuals = {
            name: self._render(self._conversation(text))
            for name, text in row.counterfactuals.items()
        }
        positions = self._positions(row, conversation, prompt) if row.character_positions else {}
        return replace(
            row, prompt=prompt, counterfactuals=counterfactuals, character_positions=positions
        )

    def _conversation(self, text: Text) -> Conversation:
        if isinstance(text, Conversation):
            turns = text.turns
        elif self.takes_plain_text:
            turns = (("user", str(text)),)
        else:
            raise AuditError(
                "plain text stands among lists of messages. Set `chat: true` to read it as one "
                "user turn."
            )
        if self.chat.system:
            if turns[0][0] == "system":
                raise AuditError("it has a system message, and `chat` gives `system`. Keep one.")
            turns = (("system", self.chat.system), *turns)
        if self.chat.prefill:
            if turns[-1][0] == "assistant":
                raise AuditError("it begins the reply, and `chat` gives `prefill`. Keep one.")
            turns = (*turns, ("assistant", self.chat.prefill))
        return Conversation(turns)

    def _render(self, conversation: Conversation) -> str:
        messages = [{"role": role, "content": content} for role, content in conversation.turns]
        text = self.template.render(messages, self.chat.options)
        for role, content in conversation.turns:
            # Templates may drop the reasoning in the assistant's earlier turns, by design.
            if role != "assistant" and content.strip() not in text:
                raise AuditError(
                    f"the model's chat template drops or changes the {role} message. Move its "
                    "text into the user's turn, or render the prompts yourself."
                )
        role, content = conversation.turns[-1]
        if role == "assistant":
            # Many templates trim a message, but a prefill's ending decides the answer's spelling.
            return text.rstrip() + content[len(content.rstrip()) :] if content.strip() else text
        return text

    def _positions(self, row: Row, conversation: Conversation, prompt: str) -> dict[str, int]:
        """Offsets in the user's text become offsets in the rendered prompt."""
        typed = conversation.user_text
        text = typed.strip()
        indent = len(typed) - len(typed.lstrip())
        turns = list(conversation.turns)
        turns[conversation.last_user_turn] = ("user", typed[:indent] + MARK + typed[indent:])
        start = self._render(Conversation(tuple(turns))).find(MARK + text)
        if not prompt.startswith(text, start):
            raise AuditError(
                "the model's chat template moves the user's text, so its positions cannot be "
                "found. Render the prompts yourself, and leave `chat` out."
            )
        return {
            name: start + max(0, offset - indent)
            for name, offset in row.character_positions.items()
        }
