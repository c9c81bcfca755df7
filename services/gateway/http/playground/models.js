// The server's models, and the parts of the page that depend on the selected one.

import { listModels } from "./api.js";
import { byId } from "./dom.js";
import { MODALITIES } from "./media.js";

const select = byId("model");
const alternatives = new Intl.ListFormat("en-GB", { type: "disjunction" });
let cards = [];

export const name = () => select.value;

const card = () => cards.find(({ id }) => id === name());

/** A server that does not say which media its model takes is offered all of them. */
const takes = (modality) => card()?.modalities?.includes(MODALITIES[modality].needs ?? modality) ?? true;

/** Greedy, unless the model's generation_config.json turns sampling on. Then the server applies that file. */
const defaultTemperature = () => (card()?.do_sample ? undefined : 0);

const number = (id) => (byId(id).value ? byId(id).valueAsNumber : undefined);

/** The settings under the message. One that is undefined is left to the server. */
export const sampling = () => ({
  maxTokens: number("max-tokens"),
  temperature: number("temperature") ?? defaultTemperature(),
});

/** An error message that names the item if the selected model does not take its modality, and otherwise "". */
export function refusal(item) {
  if (takes(item.modality)) return "";
  return `${item.name} is ${MODALITIES[item.modality].noun}, which this model does not take.`;
}

/** Read the list again, since the server may have restarted with another model. The selection is kept if possible. */
export async function refresh(signal) {
  const listed = await listModels(signal);
  const ids = (list) => JSON.stringify(list.map(({ id }) => id));
  const selected = name();
  if (ids(listed) !== ids(cards)) {
    select.replaceChildren(...listed.map(({ id }) => new Option(id, id, false, id === selected)));
  }
  cards = listed;
  adaptPage();
}

function adaptPage() {
  const offered = Object.keys(MODALITIES).filter(takes);
  const nouns = alternatives.format(offered.map((modality) => MODALITIES[modality].noun));
  const patterns = (modality) => {
    const { type = `${modality}/*`, extensions } = MODALITIES[modality];
    return [type, ...extensions.map((ending) => `.${ending}`)];
  };
  byId("invitation").textContent = offered.length ? `Drop, paste or attach ${nouns}` : "This model takes text only";
  byId("files").accept = offered.flatMap(patterns).join(",");
  byId("attach").hidden = !offered.length;
  byId("camera").hidden = !takes("image");
  // A phone cannot share its screen. Where the page is not secure, the button stays, and says what to do.
  byId("screen").hidden = !takes("image") || (isSecureContext && !navigator.mediaDevices?.getDisplayMedia);
  byId("tiles-hint").hidden = !offered.length;
  byId("corner-hint").hidden = !takes("image");
  byId("detail").parentElement.hidden = !takes("image") && !takes("video");
  byId("temperature").placeholder = defaultTemperature() ?? "auto";
}

select.onchange = adaptPage;
