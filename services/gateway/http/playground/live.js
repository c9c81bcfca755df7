// Sharing the camera or the screen. One frame is on its way at a time, so a slow server gets fewer, never older ones.

import { closeStream, grab, openStream, play } from "./capture.js";
import { byId } from "./dom.js";
import * as draft from "./draft.js";
import * as models from "./models.js";
import { following, toEnd } from "./scroll.js";
import { LiveSession } from "./session.js";
import { Turn } from "./turn.js";

const KINDS = ["camera", "screen"];
const FRAME_MS = 1000;
const MAX_ANSWERS = 50; // On the page, so that it can run for days.
const ENDINGS = { incomplete: "Cut off at the token limit.", cancelled: "Stopped." };

let sharing = null; // {kind, stream, session, detail}, where `detail` is the setting to go back to.
let question = null; // {text, asked}
let answering = false;
let clicks = 0;

export const isOn = () => Boolean(sharing);

/** Ask about the newest frames, in place of any earlier question. */
export function ask(text) {
  if (!text) return;
  dropQuestion();
  question = { text, asked: false };
  answerIfDue();
}

export function dropQuestion() {
  question = null;
  sharing?.session?.cancel();
}

async function toggle(kind) {
  const wasOn = sharing?.kind === kind;
  const click = ++clicks;
  stop();
  if (wasOn) return;
  draft.showError("");
  let mine = null;
  try {
    const stream = await openStream(kind);
    if (click !== clicks) return closeStream(stream); // Another click came while the browser was asking.
    sharing = mine = { kind, stream, session: null, detail: byId("detail").value };
    stream.getVideoTracks()[0].onended = stop; // The browser has its own button to stop sharing.
    byId("detail").value = "low";
    showSharing("Connecting");
    byId("text").focus();
    await play(stream);
    await keepConnected(mine);
  } catch (error) {
    if (click !== clicks || sharing !== mine) return;
    stop();
    draft.showError(error.message);
  }
}

function stop() {
  if (!sharing) return;
  if (question && !question.asked) draft.restore({ text: question.text, items: [] });
  question = null;
  sharing.session?.close();
  closeStream(sharing.stream);
  byId("detail").value = sharing.detail;
  sharing = null;
  showSharing("");
  byId("text").focus();
}

function showSharing(status) {
  byId("live").hidden = !sharing;
  byId("live-delay").textContent = "";
  showStatus(status);
  for (const kind of KINDS) byId(kind).ariaPressed = String(sharing?.kind === kind);
}

function showStatus(status) {
  if (byId("live-status").textContent !== status) byId("live-status").textContent = status;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function keepConnected(mine) {
  let hasWorked = false;
  while (sharing === mine) {
    try {
      await models.refresh(); // It asks for the API key if one is needed, and follows a server that has restarted.
      if (sharing !== mine) return;
      mine.session = new LiveSession(models.name());
      await mine.session.opened;
      hasWorked = true;
      await feed(mine);
    } catch (error) {
      if (!hasWorked || error.lasting || error.code === "invalid_api_key") throw error;
      if (sharing === mine) showSharing(`${error.message} Connecting again.`);
      await sleep(FRAME_MS);
    } finally {
      mine.session?.close();
    }
  }
}

/** Send frames until sharing stops, or another model is chosen. */
async function feed(mine) {
  while (sharing === mine && mine.session.model === models.name()) {
    const frame = grab(byId("detail").value);
    await mine.session.add(frame);
    if (sharing !== mine) return;
    showStatus(`Watching the ${mine.kind}.${question ? "" : " Ask a question about it."}`);
    answerIfDue();
    await sleep(frame.captured + FRAME_MS - performance.now());
  }
}

async function answerIfDue() {
  if (answering || !question || !sharing?.session?.hasFrames) return;
  if (question.asked && !byId("repeat").checked) return;
  answering = true;
  await answer(question, sharing);
  answering = false;
  if (question && !question.asked) answerIfDue();
}

async function answer(asking, mine) {
  const turn = addTurn(asking);
  asking.asked = true;
  let delay = "";
  const onText = (content, captured) => {
    if (!delay && captured !== undefined) {
      delay = `Delay ${((performance.now() - captured) / 1000).toFixed(2)} s.`;
      byId("live-delay").textContent = delay.slice(0, -1);
    }
    following(() => turn.write({ content: turn.isBlank ? content.trimStart() : content }));
  };
  try {
    const status = await mine.session.ask(asking.text, models.sampling(), onText);
    following(() => turn.end([delay, ENDINGS[status]], []));
  } catch (error) {
    following(() => turn.end([delay, sharing === mine ? error.message : ENDINGS.cancelled], []));
    if (error.lasting && question === asking) question = null;
  }
}

function addTurn({ text, asked }) {
  const turn = new Turn({ text, items: [] });
  turn.element.className = asked ? "live repeated" : "live";
  turn.showPhase("Prefilling");
  following(() => {
    byId("log").append(turn.element);
    for (const old of [...byId("log").querySelectorAll(".live")].slice(0, -MAX_ANSWERS)) old.remove();
  });
  if (!asked) toEnd();
  return turn;
}

for (const kind of KINDS) byId(kind).onclick = () => toggle(kind);
byId("live-stop").onclick = stop;
