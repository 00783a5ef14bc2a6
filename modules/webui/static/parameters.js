// A slider's span is only the usual part of its parameter's range, but Gradio cuts a typed number down to it on blur.

/** `ranges` has the least and the greatest value that each slider may hold, by its label. */
export function keepTypedNumbers(ranges) {
  const spare = (event) => {
    if (!event.target.matches?.("#parameters-tab input[type=number]")) return;
    const [least, greatest] = ranges[event.target.ariaLabel.split(" ").at(-1)];
    const number = event.target.valueAsNumber;
    if (number >= (least ?? -Infinity) && number <= (greatest ?? Infinity)) event.stopPropagation();
  };
  document.addEventListener("blur", spare, true);
}
