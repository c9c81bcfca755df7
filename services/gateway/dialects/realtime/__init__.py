"""Live sessions, in the text and image part of OpenAI's Realtime protocol."""
