// Output as a terminal would leave it, in the page's own colours so that all of it stays readable.

const CONTROL = /\x1b\[([0-9;:?]*)([A-Za-z])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()]?[0-9A-Za-z=>]?|\r*\n|[\x00-\x08\x0b-\x1f]/g;

// As a number from 0 to 7 whose bits are red, green and blue.
function nearestColour(channels) {
  const [least, most] = [Math.min(...channels), Math.max(...channels)];
  if (most - least < most / 4) return 7;
  return channels.reduce((bits, value, at) => bits | ((value > (least + most) / 2) << at), 0);
}

// Takes the arguments of code 38 or 48 from the list.
function extendedColour(codes) {
  if (codes.shift() === 2) return nearestColour(codes.splice(0, 3));
  const number = codes.shift();
  if (number < 16) return number % 8;
  return number > 231 ? 7 : nearestColour([36, 6, 1].map((unit) => Math.floor((number - 16) / unit) % 6));
}

function restyled(style, parameters) {
  const codes = parameters.split(/[;:]+/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) style = {};
    else if (code === 1 || code === 2) style = { ...style, weight: code === 1 ? "bold" : "dim" };
    else if (code === 22) style = { ...style, weight: "" };
    else if (code === 38) style = { ...style, colour: `colour-${extendedColour(codes)}` };
    else if (code === 48) extendedColour(codes);
    else if (code === 39) style = { ...style, colour: "" };
    else if ([3, 9].includes(Math.floor(code / 10))) style = { ...style, colour: `colour-${code % 10}` };
  }
  return style;
}

function terminalText(text) {
  const pieces = [];
  let [style, lineStart, hasReturned, done] = [{}, 0, false, 0];
  const add = (words) => {
    if (!words) return;
    // After a carriage return, new text replaces the line.
    if (hasReturned) pieces.length = lineStart;
    hasReturned = false;
    pieces.push([Object.values(style).join(" ").trim(), words]);
  };
  for (const found of text.matchAll(CONTROL)) {
    add(text.slice(done, found.index));
    done = found.index + found[0].length;
    if (found[2] === "m") style = restyled(style, found[1]);
    else if (found[0] === "\r" || found[2] === "G") hasReturned = true;
    else if (found[0].endsWith("\n")) [lineStart, hasReturned] = [pieces.push(["", "\n"]), false];
  }
  add(text.slice(done));
  return fragmentOf(pieces);
}

function diffText(text) {
  const classes = { "+": "colour-2", "-": "colour-1", "@": "colour-6" };
  return fragmentOf(text.split(/(?<=\n)/).map((line) => [classes[line[0]] ?? "", line]));
}

function fragmentOf(pieces) {
  const fragment = document.createDocumentFragment();
  for (const [className, words] of pieces) fragment.append(className ? element("span", className, words) : words);
  fragment.normalize();
  return fragment;
}
