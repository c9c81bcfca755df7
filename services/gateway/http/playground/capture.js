// The camera or the screen, shown in the page's video element, and its frames as JPEGs.

import { byId, element } from "./dom.js";

const SIZES = { low: 512, auto: 1536 }; // A frame's longer side, by detail.
const REASONS = {
  NotAllowedError: "permission was not given. Allow it in the browser's settings for this page, and try again",
  NotFoundError: "none was found",
  NotReadableError: "another program may be using it",
};

const video = byId("live-video");
const canvas = element("canvas");

/** Asks the user for the "camera" or the "screen", and resolves to its stream. */
export async function openStream(kind) {
  if (!navigator.mediaDevices) {
    throw new Error(`A browser shares the ${kind} only with a secure page. Open this one by HTTPS, or at localhost.`);
  }
  try {
    if (kind === "screen") return await navigator.mediaDevices.getDisplayMedia({ video: true });
    return await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: 1280 } });
  } catch (error) {
    throw new Error(`The ${kind} cannot be shared: ${REASONS[error.name] ?? error.message}.`);
  }
}

/** Resolves once the stream has a picture. */
export function play(stream) {
  video.srcObject = stream;
  return video.play();
}

export function closeStream(stream) {
  for (const track of stream.getTracks()) track.stop();
  if (video.srcObject === stream) video.srcObject = null;
}

/** The current picture: {url, detail, captured}, where the last is a `performance.now()`. */
export function grab(detail) {
  const captured = performance.now();
  const scale = Math.min(1, SIZES[detail] / Math.max(video.videoWidth, video.videoHeight));
  canvas.width = Math.max(1, Math.round(video.videoWidth * scale));
  canvas.height = Math.max(1, Math.round(video.videoHeight * scale));
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(video, 0, 0, canvas.width, canvas.height);
  return { url: canvas.toDataURL("image/jpeg", 0.85), detail, captured };
}
