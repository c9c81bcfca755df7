// The server's refusals of files, reworded to name each file as the user knows it.

import { post } from "./api.js";
import { toPart } from "./media.js";

/** The error's message, with the file's name in place of "The image at messages[2].content[0]". */
export function naming(name, { message, param }) {
  const [subject, page = "", origin] = message.match(/^(Page \d+ of )?[Tt]he \w+ at (\S+) /) ?? [];
  return subject && origin === param ? `${page}${name} ${message.slice(subject.length)}` : `${name}: ${message}`;
}

/**
 * Send one file alone, and resolve to a message if the server refuses it.
 * /tokenize reads through a video, a sound or a PDF, but reads only an image's header. So an image gets an answer of
 * one token at low detail, which decodes all its pixels and costs the tower little.
 */
export async function check(item, model, signal) {
  const body = { model, messages: [{ role: "user", content: [toPart(item, "low")] }] };
  try {
    if (item.modality === "image") await post("v1/chat/completions", { ...body, max_completion_tokens: 1 }, signal);
    else await post("tokenize", body, signal);
  } catch (error) {
    if (error.code === "invalid_media") return naming(item.name, error);
  }
}
