// For widgets whose HTML the server sends in parts, and whose plain controls are sent along with each event.
//   [data-form] [name=x]     becomes the field `form.x`. Checkboxes give the list of the ticked values.
//   data-on-change="action"  fires that action when the control is changed.
//   data-key                 tells elements of one kind apart. One whose key changes is made anew.
import { mount as mountWidget, submitFrom } from "./widget.js";

export function mount(element, trigger) {
  mountWidget(element, (name, fields) => trigger(name, { ...fields, ...valuesIn(element) }));
  element.addEventListener("change", ({ target }) => {
    if (target.dataset.onChange) submitFrom(target, { action: target.dataset.onChange });
  });
}

/** Patches the DOM in place, so that typed text, the focus, an open <details> and a click in progress survive. */
export function showParts(parts) {
  for (const [id, html] of Object.entries(parts)) {
    const part = document.getElementById(id);
    if (!part || part.shown === html) continue;
    part.shown = html;
    updateChildren(part, Object.assign(document.createElement("template"), { innerHTML: html }).content);
  }
}

/** Fires a follow-up event, so that a handler can show its quick results before it does the slow work. */
export function submit({ id, action }) {
  const part = document.getElementById(id);
  if (part) submitFrom(part, { action });
}

function valuesIn(element) {
  const fields = {};
  for (const control of element.querySelectorAll("[data-form] [name]")) {
    const name = `form.${control.name}`;
    if (control.type !== "checkbox") fields[name] = control.value;
    else if (control.checked) (fields[name] ??= []).push(control.value);
  }
  return fields;
}

function updateChildren(parent, wanted) {
  const old = Map.groupBy(parent.childNodes, keyOf);
  const nodes = [...wanted.childNodes].map((fresh) => update(old.get(keyOf(fresh))?.shift(), fresh));
  for (const unused of old.values()) unused.forEach((node) => node.remove());
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(node, fresh) {
  if (!node) return fresh;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.shown = undefined; // The node may be a part itself, whose cached HTML is now stale.
  updateChildren(node, fresh);
  return node;
}

function keyOf(node) {
  return JSON.stringify([node.nodeName, node.id, node.dataset?.key, node.dataset?.action]);
}
