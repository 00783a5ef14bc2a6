// A slider covers only the usual part of its parameter's range, but Gradio clamps a typed number to it on blur.

/** `ranges` has the least and the greatest value that each slider may hold, by its label. */
export function keepTypedNumbers(ranges) {
  const skipClamping = (event) => {
    if (!event.target.matches?.("#parameters-tab input[type=number]")) return;
    const [least, greatest] = ranges[event.target.ariaLabel.split(" ").at(-1)];
    const number = event.target.valueAsNumber;
    if (number >= (least ?? -Infinity) && number <= (greatest ?? Infinity)) event.stopPropagation();
  };
  document.addEventListener("blur", skipClamping, true);
}
