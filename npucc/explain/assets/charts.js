// The timeline and the memory plan, on canvases: they may hold tens of thousands of boxes.
function chart(canvas, height, layout) {
  let boxes = [];
  const draw = () => {
    const [width, ratio] = [canvas.clientWidth, window.devicePixelRatio];
    Object.assign(canvas, { width: width * ratio, height: height * ratio });
    canvas.style.height = `${height}px`;
    const context = canvas.getContext("2d");
    context.scale(ratio, ratio);
    context.font = "11px system-ui, sans-serif";
    context.fillStyle = colors.get("dim");
    boxes = layout(width, context);
    for (const box of boxes) {
      const gap = (length) => Math.max(length > 3 ? length - 1 : length, 1);
      context.fillStyle = box.isChosen?.() ? colors.get("chosen") : box.color;
      context.fillRect(box.x, box.y, gap(box.width), gap(box.height));
    }
  };
  const under = ({ offsetX: x, offsetY: y }) =>
    boxes.findLast((b) => x >= b.x - 1 && x <= b.x + b.width + 1 && y >= b.y - 1 && y <= b.y + b.height + 1);
  canvas.addEventListener("click", (event) => under(event)?.onClick());
  canvas.addEventListener("mouseleave", () => (byId("tip").hidden = true));
  canvas.addEventListener("mousemove", (event) => {
    const [box, tip] = [under(event), byId("tip")];
    tip.hidden = !box;
    tip.textContent = box ? printable(box.label()) : "";
    tip.style.left = `${Math.min(event.clientX + 12, window.innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  });
  new ResizeObserver(draw).observe(canvas);
  return draw;
}

function timeline() {
  const [LANE, LEFT] = [18, 140];
  const chips = [...new Set(report.segments.map((s) => s.device))].filter((d) => d !== "host").sort();
  const lanes = ["host", "transfers", "launches", ...chips];
  const transfers = report.segments.map(() => []);
  data.transfers.forEach((each) => transfers[each.segment].push(each));
  const spans = [];
  let now = 0;
  const add = (lane, us, label, onClick, isChosen) => {
    if (us) spans.push({ lane, start: now, us, label: () => `${label}: ${duration(us)}`, onClick, isChosen });
    now += us;
  };
  report.segments.forEach((segment, number) => {
    const name = `segment ${number}`;
    const open = () => showOnly(name, [...nodes.keys()].filter((n) => nodes[n].segment === number));
    const send = (each) =>
      add("transfers", each.us, `${each.isUpload ? "upload" : "download"} of ${each.value}`, () =>
        each.node === null ? open() : choose(each.node),
      );
    transfers[number].filter((each) => each.isUpload).forEach(send);
    add("launches", segment.launch_us, `launch of ${name}`, open);
    const label = `${name}, ${counted(segment.nodes, "node")} from ${segment.first}`;
    add(segment.device, segment.compute_us, label, open, () => nodes[view.chosen]?.segment === number);
    transfers[number].filter((each) => !each.isUpload).forEach(send);
  });
  return chart(byId("timeline"), LANE * lanes.length + 14, (width, context) => {
    const scale = (width - LEFT) / (now || 1);
    lanes.forEach((lane, n) => {
      const us = spans.reduce((sum, span) => sum + (span.lane === lane ? span.us : 0), 0);
      context.fillText(lane, 0, n * LANE + 12);
      context.fillText(duration(us), LEFT - 12 - context.measureText(duration(us)).width, n * LANE + 12);
    });
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      const label = duration(now * share);
      const x = LEFT + now * share * scale - share * context.measureText(label).width;
      context.fillText(label, x, LANE * lanes.length + 11);
    }
    return spans.map((span) => ({
      ...span,
      x: LEFT + span.start * scale,
      y: lanes.indexOf(span.lane) * LANE,
      width: span.us * scale,
      height: LANE - 2,
      color: colorOf(span.lane),
    }));
  });
}

function memoryPlan(chip) {
  const HEIGHT = 120;
  const slots = data.slots[chip.device];
  const arena = chip.state_bytes + chip.activation_bytes || 1;
  const steps = slots.reduce((most, slot) => Math.max(most, slot.life[1] + 1), 1);
  const canvas = element("canvas");
  const held = `${size(chip.weight_bytes)} of weights and an arena of ${size(arena)}, in ${size(chip.capacity_bytes)}`;
  byId("memory").append(element("div", "dim", `${chip.device}: ${held}`), canvas);
  return chart(canvas, HEIGHT, (width) =>
    slots.map((slot) => ({
      x: (slot.life[0] * width) / steps,
      y: HEIGHT * (1 - (slot.offset + slot.bytes) / arena),
      width: ((slot.life[1] - slot.life[0] + 1) * width) / steps,
      height: (HEIGHT * slot.bytes) / arena,
      color: colorOf(nodes[slot.node]?.device === chip.device ? "npu" : "transfers"),
      isChosen: () => slot.node !== null && slot.node === view.chosen,
      label: () => `${slot.value}: ${size(slot.bytes)} at offset ${slot.offset}`,
      onClick: () => slot.node !== null && choose(slot.node),
    })),
  );
}
