// The Parameters tab's sliders, and the shortcuts to its preset and temperature that stand beside the chat.
import { mount } from "./widget.js";

const PAUSE_MS = 100;
const $ = (id) => document.getElementById(`shortcut-${id}`);

export function mountShortcuts(element, trigger) {
  mount(element, trigger);
  const send = (action, value) => trigger("submit", { action, value });
  const timers = {};
  element.addEventListener("input", ({ target }) => {
    const action = target === $("preset") ? "pick" : "temperature";
    if (action === "temperature") $(target === $("slider") ? "number" : "slider").value = target.value;
    clearTimeout(timers[action]);
    if (target.validity.valid) timers[action] = setTimeout(send, PAUSE_MS, action, target.value);
  });
  // An invalid number is sent too, so that the server refuses it and shows the value in effect.
  element.addEventListener("focusout", ({ target }) => target.validity?.valid === false && send("temperature", target.value));
}

export function showShortcuts({ names, preset, changes, temperature, isGreedy }) {
  const options = [...$("preset").options];
  if (String(names) !== String(options.map(({ value }) => value))) {
    $("preset").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  $("preset").value = preset;
  if (!changes.length && $("changed").contains(document.activeElement)) $("preset").focus();
  $("changed").hidden = !changes.length;
  $("changed").firstElementChild.textContent = `Changed: ${changes.join(", ")}`;
  $("greedy").hidden = !isGreedy;
  $("temperature").hidden = isGreedy;
  if (!$("temperature").contains(document.activeElement)) $("slider").value = $("number").value = temperature;
}

/**
 * A slider covers only the usual part of its parameter's range, but Gradio clamps a typed number to it on blur.
 * `ranges` has the least and the greatest value that each slider may hold, by its label.
 */
export function keepTypedNumbers(ranges) {
  const skipClamping = (event) => {
    if (!event.target.matches?.("#parameters-tab input[type=number]")) return;
    const [least, greatest] = ranges[event.target.ariaLabel.split(" ").at(-1)];
    const number = event.target.valueAsNumber;
    if (number >= (least ?? -Infinity) && number <= (greatest ?? Infinity)) event.stopPropagation();
  };
  document.addEventListener("blur", skipClamping, true);
}
