// The conversation. A turn is added to the history only once it is answered, so a failed turn cannot break later ones.

import { streamChat } from "./api.js";
import { byId } from "./dom.js";
import * as draft from "./draft.js";
import * as live from "./live.js";
import { release, toPart } from "./media.js";
import * as models from "./models.js";
import { check, naming } from "./refusals.js";
import { report } from "./report.js";
import { following, keepingInView, toEnd } from "./scroll.js";
import { Turn } from "./turn.js";

const DOUBLE_CLICK_MS = 500;
const ENDINGS = { length: "Cut off at the token limit.", stopped: "Stopped." };

let chat = { messages: [], items: new Map() }; // Items are keyed by origin, such as "messages[0].content[1]".
let running = null; // The AbortController of the answer that is being written.
let checking = null; // The AbortController of the requests that check a failed question's other files.
let lastClick = -Infinity; // When Send or Stop was last clicked.

async function send() {
  await draft.ready();
  if (running) return;
  const question = draft.take();
  if (!question.text && !question.items.length) return;
  checking?.abort();
  const before = chat;
  const asked = withQuestion(before, question);
  const selected = models.name();
  const turn = new Turn(question);
  byId("log").append(turn.element);
  setRunning(new AbortController());
  toEnd();

  const { error, model, reason, details, usage } = await answer(asked, question, turn, running.signal);
  setRunning(null);
  if (chat !== before) {
    turn.remove(); // A new chat has begun.
    question.items.forEach(release);
    return;
  }

  const reports = details && usage ? [report(details, usage, asked.items)] : [];
  const replaced = selected && model && model !== selected;
  const notes = replaced ? [`The server no longer has ${selected}, so ${model} answered.`] : [];
  if (!error && turn.content.trim()) {
    chat = { ...asked, messages: [...asked.messages, { role: "assistant", content: turn.content }] };
    keepingInView(turn.contentElement, () => turn.end([ENDINGS[reason], ...notes], reports));
    return;
  }
  keepingInView(turn.contentElement, () => {
    if (turn.isBlank && !details) turn.remove();
    else turn.end(["With no whole answer, this turn is left out of the conversation.", ...notes], reports);
    draft.restore(question);
    if (error) showFailure(error, asked, question);
  });
}

function withQuestion({ messages, items }, question) {
  const content = question.items.map((item) => toPart(item, byId("detail").value));
  if (question.text) content.push({ type: "text", text: question.text });
  const added = question.items.map((item, part) => [`messages[${messages.length}].content[${part}]`, item]);
  return { messages: [...messages, { role: "user", content }], items: new Map([...items, ...added]) };
}

/** Stream the answer into `turn`, and resolve to how it ended. */
async function answer({ messages, items }, question, turn, signal) {
  const ending = {};
  // The server holds its response until the first token, so the page cannot tell encoding from prefilling.
  const waiting = question.items.length ? "Encoding and prefilling" : "Prefilling";
  const onUpload = (sent) => turn.showPhase(sent < 1 ? `Uploading, ${Math.floor(100 * sent)}%` : waiting);
  const onChunk = ({ choices, usage }) => {
    if (usage) ending.usage = usage;
    for (const { delta, finish_reason: reason, details } of choices) {
      following(() => turn.write(delta));
      if (reason) Object.assign(ending, { reason, details });
    }
  };
  try {
    await models.refresh(signal);
    const unsupported = [...items.values()].filter(models.refusal);
    if (unsupported.length) return { error: { unsupported } };
    ending.model = models.name();
    const { maxTokens, temperature } = models.sampling();
    const request = { model: ending.model, messages, max_completion_tokens: maxTokens, temperature };
    onUpload(0);
    await streamChat(request, { signal, onUpload, onChunk });
    return ending;
  } catch (error) {
    return signal.aborted ? { model: ending.model, reason: "stopped" } : { error };
  }
}

/** Show why a question failed, naming each file that is at fault. */
async function showFailure(error, asked, question) {
  const culprit = asked.items.get(error.param);
  if (!culprit && !error.unsupported) return draft.showError(error.message);
  const earlier = [];
  for (const item of error.unsupported ?? [culprit]) {
    const message = culprit ? naming(item.name, error) : models.refusal(item);
    if (question.items.includes(item)) draft.showFileError(item, message);
    else earlier.push(message);
  }
  if (earlier.length) draft.showError([...earlier, "Begin a new chat to leave out earlier files."].join("\n"));
  if (!culprit) return;

  // The server names only the first bad file that it finds, so the question's other files are tried one by one.
  checking = new AbortController();
  const { signal } = checking;
  for (const item of question.items) {
    if (item === culprit || !draft.has(item)) continue;
    const message = await check(item, models.name(), signal);
    if (signal.aborted) return;
    if (message) draft.showFileError(item, message);
  }
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) byId("text").focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

/** Send and Stop take each other's place, so the second click of a double click on one lands on the other. */
function ignoringSecondClick(action) {
  return (event) => {
    event.preventDefault();
    if (!event.detail) return action(); // The keyboard made this click.
    const isSecond = event.detail > 1 || event.timeStamp - lastClick < DOUBLE_CLICK_MS; // `detail` may miss taps.
    lastClick = event.timeStamp;
    if (isSecond) byId("text").focus();
    else action();
  };
}

byId("send").onclick = ignoringSecondClick(() => byId("composer").requestSubmit());
byId("stop").onclick = ignoringSecondClick(() => running?.abort());

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (live.isOn()) live.ask(draft.takeText());
  else send();
};

byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit(); // Enter may still be held down from pressing Stop.
};

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  running?.abort();
  live.dropQuestion();
});

byId("new").onclick = () => {
  running?.abort();
  live.dropQuestion();
  chat.items.forEach(release);
  chat = { messages: [], items: new Map() };
  byId("log").replaceChildren();
  draft.showError("");
  byId("text").focus();
};

models.refresh().catch((error) => draft.showError(error.message));
