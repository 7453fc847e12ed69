const UNITS = [
  ["GiB", 2 ** 30],
  ["MiB", 2 ** 20],
  ["KiB", 2 ** 10],
];

function unitFor(bytes) {
  return UNITS.find(([, scale]) => bytes >= scale) ?? ["B", 1];
}

function scaled(bytes, scale) {
  const value = bytes / scale;
  return value.toFixed(Number.isInteger(value) || value >= 100 ? 0 : 1);
}

export function size(bytes) {
  const [unit, scale] = unitFor(bytes);
  return bytes ? `${scaled(bytes, scale)} ${unit}` : "0";
}

/** "5.9 of 11.1 GiB" */
export function sizeOf(part, whole) {
  const [unit, scale] = unitFor(whole);
  return `${scaled(part, scale)} of ${scaled(whole, scale)} ${unit}`;
}

export function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
}

export function ago(seconds) {
  if (seconds < 5) return "just now";
  if (seconds < 60) return `${Math.floor(seconds / 5) * 5} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  return `${Math.floor(seconds / 3600)} h ago`;
}

export function deviceName(device) {
  return device === "cpu" ? "System RAM" : device.replace("cuda:", "GPU ");
}
