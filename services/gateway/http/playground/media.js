// A user's file as an item: {name, modality, preview, data}, of which the last two are URLs.

import { element } from "./dom.js";

// The extensions are those of formats that the server reads, and for which a browser may give no type or a wrong one.
export const MODALITIES = {
  image: { noun: "an image", extensions: "heic heif avif tif tiff".split(" ") },
  video: {
    noun: "a video",
    extensions: [
      ..."mkv mov m4v 3gp 3g2 avi ts mts m2ts m2t mpg mpeg m2v vob flv f4v wmv asf".split(" "),
      ..."ogv mxf dv rm rmvb nut ivf y4m h264 264 h265 265 hevc".split(" "),
    ],
  },
  audio: {
    noun: "a sound",
    extensions: "flac opus oga m4a mka aac aif aiff au caf amr wma w64 ac3 eac3 wv sph".split(" "),
  },
  pdf: { noun: "a PDF", extensions: ["pdf"], type: "application/pdf", needs: "image" },
};

/** "image", "video", "audio" or "pdf", or undefined for any other file. */
export function modalityOf({ name, type }) {
  const extension = name.split(".").pop().toLowerCase();
  const byExtension = Object.keys(MODALITIES).find((modality) => MODALITIES[modality].extensions.includes(extension));
  if (type === MODALITIES.pdf.type) return "pdf";
  return type.match(/^(image|video|audio)\//)?.[1] ?? byExtension;
}

export async function readItem(file) {
  const { name } = file;
  const modality = modalityOf(file);
  // Only a video's or a sound's type is kept, so that a file such as an SVG can never open as a page.
  const type = /^(video|audio)\//.test(file.type) ? file.type : "";
  try {
    // A copy, since the file may be edited and attached again.
    const copy = new Blob([await file.arrayBuffer()], { type });
    return { name, modality, data: await dataUrl(copy), preview: URL.createObjectURL(copy) };
  } catch {
    throw new Error(`${name} cannot be read, or is too large for this browser.`);
  }
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onloadend = () => (reader.result ? resolve(reader.result) : reject(reader.error));
    reader.readAsDataURL(blob);
  });
}

export const release = (item) => URL.revokeObjectURL(item.preview);

export function toPart({ modality, data }, detail) {
  // A `file` part has no `detail`, and the server also takes a PDF as an image.
  if (modality === "pdf" && detail === "auto") return { type: "file", file: { file_data: data } };
  const type = `${MODALITIES[modality].needs ?? modality}_url`;
  return { type, [type]: modality === "audio" ? { url: data } : { url: data, detail } };
}

export function preview({ name, modality, preview: src }, controls = false) {
  if (modality === "pdf") return element("span", { className: "no-preview" }, controls ? name : "PDF");
  const shown =
    modality === "image"
      ? element("img", { src, alt: name })
      : element(modality, { src, controls, preload: "metadata", ariaLabel: name });
  shown.onerror = () => shown.replaceWith(element("span", { className: "no-preview" }, `No preview of ${name}`));
  return shown;
}
