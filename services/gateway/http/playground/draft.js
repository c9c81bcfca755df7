// The message being written: {text, items}.

import { byId, element } from "./dom.js";
import { modalityOf, preview, readItem, release } from "./media.js";
import * as models from "./models.js";

const text = byId("text");
let items = [];
let reading = Promise.resolve();
let generalError = "";
const fileErrors = new Map(); // Error messages by item. Each is shown for as long as its item is attached.

export const has = (item) => items.includes(item);

/** Show an error until the user next sends, attaches or removes something. */
export function showError(message) {
  generalError = message;
  showErrors();
}

export function showFileError(item, message) {
  if (has(item)) fileErrors.set(item, message);
  showErrors();
}

function showErrors() {
  const messages = [generalError, ...items.map((item) => fileErrors.get(item))];
  byId("error").textContent = messages.filter(Boolean).join("\n");
  items.forEach((item, index) => byId("attachments").children[index].classList.toggle("bad", fileErrors.has(item)));
}

/** Resolves once every file that was attached has been read. */
export const ready = () => reading;

export function take() {
  const draft = { text: text.value.trim(), items };
  text.value = "";
  fileErrors.clear();
  generalError = "";
  show([]);
  return draft;
}

/** The text alone, for a live question. Any files stay attached. */
export function takeText() {
  const taken = text.value.trim();
  text.value = "";
  showError("");
  return taken;
}

/** Put a message back, before whatever has been written since. */
export function restore(draft) {
  text.value = [draft.text, text.value].filter(Boolean).join("\n");
  show([...draft.items, ...items]);
}

function attach([...files]) {
  showError("");
  text.focus();
  reading = reading.then(async () => {
    const results = await Promise.allSettled(files.map(readIfTaken));
    show([...items, ...results.flatMap(({ value }) => value ?? [])]);
    showError(results.flatMap(({ reason }) => reason?.message ?? []).join("\n"));
  });
}

async function readIfTaken(file) {
  const described = { name: file.name, modality: modalityOf(file) };
  if (!described.modality) throw new Error(`${file.name} is not an image, a video, a sound or a PDF.`);
  // The server may have changed its model. If it cannot be reached, the last list of models decides.
  if (models.refusal(described)) await models.refresh().catch(() => {});
  if (models.refusal(described)) throw new Error(models.refusal(described));
  return readItem(file);
}

function show(attached) {
  items = attached;
  byId("attachments").replaceChildren(...items.map(chip));
  showErrors();
}

function chip(item) {
  const onclick = () => {
    fileErrors.delete(item);
    generalError = ""; // The error may have been about too many files, or too large a request.
    show(items.filter((other) => other !== item));
    release(item);
    text.focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${item.name}`, onclick }, "×");
  return element("li", {}, preview(item), element("span", { className: "name" }, item.name), remove);
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // Otherwise picking the same file again would fire no change event.
};

document.addEventListener("paste", (event) => {
  const files = [...event.clipboardData.files];
  if (!files.length) return;
  // Attaching moves the focus to the message, where the browser then pastes the clipboard's text.
  if (onlyNames(event.clipboardData.getData("text/plain"), files)) event.preventDefault();
  attach(files);
});

/** A file manager copies each file's name or path as text too, which the user did not mean to paste. */
function onlyNames(pasted, files) {
  const names = files.flatMap(({ name }) => [name, encodeURI(name)]);
  const lines = pasted.split(/[\r\n]+/).filter(Boolean);
  return lines.every((line) => names.includes(line.replace(/^(file:|[A-Z]:)?[\\/](.*[\\/])?/, "")));
}

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
