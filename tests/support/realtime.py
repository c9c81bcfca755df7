"""A live session through the `openai` client, which keeps track of the items that the server says it holds."""

from contextlib import contextmanager

import openai
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from support.images import image_part, noise

_SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


def frame(seed=0, image=None):
    url = image_part(noise(64, 64, seed) if image is None else image)["image_url"]["url"]
    return {"type": "input_image", "image_url": url, "detail": "low"}


def text(words):
    return {"type": "input_text", "text": words}


class Live:
    def __init__(self, connection):
        self.connection = connection
        self.events = []
        self.held = []  # Ids, in order.
        self.dropped = {}  # Reasons, by id.
        self._contents = {}

    def send(self, *parts, role="user", name=None, **fields):
        name = name or f"i{len(self._contents)}"
        self._contents[name] = role, parts
        item = {"type": "message", "id": name, "role": role, "content": [*parts]}
        self.connection.conversation.item.create(item=item, **fields)
        return name

    def add(self, *parts, **fields):
        """Send an item, and wait until it is prefilled."""
        name = self.send(*parts, **fields)
        while self.until("conversation.item.done").item.id != name:
            pass
        return name

    def update(self, **settings):
        self.connection.session.update(session={"type": "realtime", **settings})
        return self.until("session.updated").session

    def respond(self, **options):
        self.connection.response.create(response=options)
        return self.until("response.done").response

    def wait_until_read(self):
        """Wait until the server has read every event so far. It refuses an unknown one at once, whatever is queued."""
        self.connection.send({"type": "unknown"})
        assert "is not known" in self.until("error").error.message

    def until(self, kind):
        """Read up to the next event of a kind. Each must fit OpenAI's schema, and none may be an unexpected error."""
        while True:
            data = self.connection._connection.recv(120)
            event = self.connection.parse_event(data)
            if event.type != "conversation.item.retrieved":  # The client has no class for it.
                _SERVER_EVENT.validate_json(data)
            self._follow(event)
            if event.type == kind:
                return event
            assert event.type != "error", event.error

    def _follow(self, event):
        self.events.append(event)
        if event.type == "conversation.item.added":
            after = event.previous_item_id
            self.held.insert(self.held.index(after) + 1 if after else 0, event.item.id)
        elif event.type == "conversation.item.deleted":
            self.dropped[event.item_id] = event.reason
            self.held = [name for name in self.held if name != event.item_id]
        elif event.type == "response.output_item.done":
            self._contents[event.item.id] = "assistant", [text(part.text) for part in event.item.content]

    def messages(self, names):
        """The chat completion's messages for these items."""
        messages = []
        for role, parts in map(self._contents.get, names):
            if not parts:
                continue
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += [
                {"type": "text", "text": part["text"]} if "text" in part else image_part(part["image_url"], "low")
                for part in parts
            ]
        return messages

    def check_answer(self, stack, instructions="", **fields):
        """Ask for a response, which must be that of a chat that shares no cache with the session."""
        response = self.respond()
        (item,) = response.output
        system = [{"role": "system", "content": instructions}] if instructions else []
        messages = system + self.messages(self.held[: self.held.index(item.id)])
        chat = stack.chat(messages, max_tokens=8, extra_body={"cache_salt": response.id}, **fields)
        assert item.content[0].text == chat.choices[0].message.content != ""
        assert response.usage.input_tokens == chat.usage.prompt_tokens
        return response


@contextmanager
def live(server, key="none", **settings):
    with openai.OpenAI(base_url=server.url, api_key=key) as client, client.realtime.connect() as connection:
        session = Live(connection)
        session.until("session.created")
        session.update(**{"temperature": 0, "max_output_tokens": 8} | settings)
        yield session
