// One connection to v1/realtime. An error with `lasting` would only happen again, and any other may pass.

import { openSocket } from "./api.js";

const MAX_FRAMES = 4;
const MESSAGE_TOO_BIG = 1009;
const PASSING_CODES = ["server_overloaded", "session_expired"];
// A browser does not tell a page why its handshake was refused.
const REFUSED =
  "The server opens no live session. It may be at --max-sessions. " +
  "A proxy before it must pass WebSockets, and either the Host header or an origin in --allowed-origins.";

const message = (part) => ({ type: "message", role: "user", content: [part] });

export class LiveSession {
  #socket;
  #count = 0;
  #held = new Map(); // When each frame in the session was captured, by its id, oldest first.
  #frame = null; // The frame that is on its way: {id, captured, resolve, reject}.
  #question = null; // The open question: {onText, resolve, reject}, and later `begun`, `captured` and `error`.
  #closed = null; // The error that ended the connection.

  /** `opened` settles when the handshake does. */
  constructor(model) {
    this.model = model;
    this.#socket = openSocket(model);
    this.#socket.onmessage = ({ data }) => this.#handle(JSON.parse(data));
    this.opened = new Promise((resolve, reject) => {
      this.#socket.onopen = resolve;
      this.#socket.onclose = ({ code }) => {
        const lasting = code === MESSAGE_TOO_BIG;
        const text = lasting ? "A frame is too large for the server. Set Detail to low." : "The connection was lost.";
        this.#closed = Object.assign(new Error(text), { lasting });
        reject(new Error(REFUSED));
        this.#frame?.reject(this.#closed);
        this.#question?.reject(this.#closed);
      };
    });
  }

  get hasFrames() {
    return this.#held.size > 0 && !this.#closed;
  }

  close() {
    this.#socket.close();
  }

  /** Resolves once the server has prefilled or skipped the frame. */
  add({ url, detail, captured }) {
    if (this.#closed) return Promise.reject(this.#closed);
    // Old frames go in a group, since each deletion makes the server prefill the later ones again.
    const old = this.#held.size < MAX_FRAMES ? [] : [...this.#held.keys()].slice(0, -MAX_FRAMES / 2);
    for (const id of old) this.#send("conversation.item.delete", "delete", { item_id: id });
    const id = `frame_${this.#count++}`;
    const item = { id, ...message({ type: "input_image", image_url: url, detail }) };
    this.#send("conversation.item.create", id, { item });
    return new Promise((resolve, reject) => (this.#frame = { id, captured, resolve, reject }));
  }

  /**
   * Resolves to the response's status. `onText` gets each piece of the answer, and when its newest frame was captured.
   * The question and its answer stay out of the session, so that no answer copies an earlier one.
   */
  ask(text, { maxTokens, temperature }, onText) {
    const input = [message({ type: "input_text", text })];
    const response = { conversation: "none", append_input: true, input, max_output_tokens: maxTokens, temperature };
    response.reasoning = { effort: "none" }; // A session never sends its reasoning, which would only delay the answer.
    this.#send("response.create", "question", { response });
    const answered = new Promise((resolve, reject) => (this.#question = { onText, resolve, reject }));
    return answered.finally(() => (this.#question = null));
  }

  cancel() {
    if (!this.#question) return;
    this.#question.cancelled = true;
    if (this.#question.begun) this.#send("response.cancel", "cancel");
  }

  #send(type, id, fields) {
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    this.#socket.send(JSON.stringify({ type, event_id: id, ...fields }));
  }

  #handle(event) {
    const frame = (event.item?.id ?? event.item_id) === this.#frame?.id ? this.#frame : null;
    const question = this.#question;
    switch (event.type) {
      case "conversation.item.added":
        return frame && this.#held.set(frame.id, frame.captured);
      case "conversation.item.done":
        return frame?.resolve();
      case "conversation.item.deleted":
        this.#held.delete(event.item_id);
        return frame?.resolve();
      case "response.created":
        if (question) question.begun = true;
        return question?.cancelled && this.cancel();
      case "response.output_item.added": // By now, any frame that was sent before the question has been added.
        return question && (question.captured = [...this.#held.values()].at(-1));
      case "response.output_text.delta":
        return question?.onText(event.delta, question.captured);
      case "response.done":
        if (event.response.status !== "failed") return question?.resolve(event.response.status);
        return question?.reject(question.error ?? new Error("The answer failed."));
      case "error":
        return this.#fail(event.error);
    }
  }

  #fail({ message: text, type, code, event_id: cause }) {
    if (cause === "delete" || cause === "cancel") return; // The frame or the answer had already gone.
    const lasting = type === "invalid_request_error" && !PASSING_CODES.includes(code);
    const error = Object.assign(new Error(text), { lasting });
    if (cause === this.#frame?.id) this.#frame?.reject(error);
    else if (this.#question?.begun) this.#question.error = error;
    else if (cause === "question") this.#question?.reject(error);
  }
}
