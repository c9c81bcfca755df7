// Calls to the server. URLs are relative, so that the page works behind a proxy's prefix.

import { byId } from "./dom.js";

const CONNECTION_LOST = "The connection was lost before the answer ended.";

let key = "";

/** The model cards: the base model's, and then its adapters'. */
export async function listModels(signal) {
  return JSON.parse(await call("v1/models", { signal })).data;
}

export async function post(url, body, signal) {
  return JSON.parse(await call(url, { body, signal }));
}

/** Calls `onChunk` with each chunk of a streamed answer, and throws unless the answer is whole. */
export async function streamChat(request, { signal, onUpload, onChunk }) {
  const body = { ...request, stream: true, stream_options: { include_usage: true }, return_details: true };
  let done = false;
  const onLine = (line) => {
    if (!line.startsWith("data: ")) return;
    const data = line.slice("data: ".length);
    done ||= data === "[DONE]";
    if (done) return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw apiError(chunk.error);
    onChunk(chunk);
  };
  await call("v1/chat/completions", { body, signal, onUpload, onLine });
  if (!done) throw new Error(CONNECTION_LOST);
}

/** A WebSocket for a live session. A browser cannot set its headers, so the key goes in a subprotocol. */
export function openSocket(model) {
  const url = new URL(`v1/realtime?${new URLSearchParams({ model })}`, document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const escaped = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, ["realtime", ...(key ? [`openai-insecure-api-key.${escaped}`] : [])]);
}

const apiError = ({ message, param, code }) => Object.assign(new Error(message), { param, code });

/** The text of a successful response. On a 401 it asks the user for a key and tries again. */
async function call(url, options) {
  for (;;) {
    const { status, responseText } = await sendRequest(url, options);
    if (status === 200) return responseText;
    if (status !== 401 || !(await askForKey())) throw responseError(status, responseText);
  }
}

function responseError(status, text) {
  try {
    const { error } = JSON.parse(text);
    if (error.message) return apiError(error);
  } catch {
    // A proxy's own errors are not JSON.
  }
  return new Error(`The server answered ${status}.`);
}

/**
 * One request, made with XMLHttpRequest because fetch() does not report an upload's progress.
 * `onUpload` gets the fraction of the body that has been sent, and `onLine` each line of a successful response.
 */
function sendRequest(url, { body, signal, onUpload, onLine }) {
  const xhr = new XMLHttpRequest();
  const abort = () => xhr.abort();
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort);
    let answering = false;
    let consumed = 0;
    xhr.onreadystatechange = () => {
      if (xhr.status !== 200) return;
      answering = true;
      const end = xhr.responseText.lastIndexOf("\n") + 1;
      const lines = xhr.responseText.slice(consumed, end).split("\n");
      consumed = end;
      try {
        for (const line of lines) onLine?.(line);
      } catch (error) {
        reject(error);
        xhr.abort();
      }
    };
    xhr.upload.onprogress = ({ loaded, total }) => onUpload?.(loaded / total);
    xhr.onload = () => resolve(xhr);
    xhr.onerror = xhr.onabort = () => reject(new Error(answering ? CONNECTION_LOST : "The server cannot be reached."));
    xhr.open(body ? "POST" : "GET", url);
    if (body) xhr.setRequestHeader("Content-Type", "application/json");
    if (key) xhr.setRequestHeader("Authorization", `Bearer ${key}`);
    xhr.send(body && JSON.stringify(body));
  }).finally(() => signal?.removeEventListener("abort", abort));
}

/** Resolves to whether the user gave a key. */
async function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = key ? "That key was refused." : "It is kept until you close or reload this page.";
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  key = dialog.returnValue ? byId("key").value.trim() : "";
  return Boolean(key);
}
