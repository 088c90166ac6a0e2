// Asks for an API key once the router has refused to answer without a valid one.

import { hasKey, setKey } from "./api.js";
import { byId, fill } from "./dom.js";

const form = byId("key-form");
const input = form.querySelector("input");

export const isAskingForKey = () => !form.hidden;

export function askForKey() {
  const reason = hasKey() ? "That key is not valid." : "Workers and prompts need an API key.";
  form.hidden = false;
  fill(form, { reason });
  if (document.activeElement === document.body) input.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(input.value.trim());
  form.reset();
  form.hidden = true;
});
