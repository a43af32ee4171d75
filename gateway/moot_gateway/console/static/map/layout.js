// Places a graph in columns, so that calls run from left to right.

export const NODE = { width: 164, height: 44 };
const GAP = { across: 124, down: 22 };
const LANE = 14; // the room for a call that passes through a column
const MARGIN = 32;

export const callerId = (edge) => `${edge.outside ? "caller" : "agent"} ${edge.caller}`;
export const edgeId = (edge) => `${callerId(edge)} ${edge.callee}`;

/** Gives the nodes with their centres, and each edge with the points that it runs through. */
export function layOut(edges) {
  const nodes = new Map();
  const node = (id, name, outside) =>
    nodes.get(id) ??
    nodes.set(id, { name, outside, out: [], near: [], height: NODE.height }).get(id);
  // By name, so that nothing moves when only the counts change.
  const links = edges
    .toSorted((a, b) =>
      a.outside === b.outside ? edgeId(a).localeCompare(edgeId(b)) : b.outside - a.outside,
    )
    .map((edge) => {
      const from = node(callerId(edge), edge.caller, edge.outside);
      const link = { edge, from, to: node(`agent ${edge.callee}`, edge.callee, false) };
      from.out.push(link);
      return link;
    });
  const columns = assignColumns([...nodes.values()]);
  for (const link of links) link.points = thread(link, columns);
  const height = arrange(columns);
  const width = columns.length * (NODE.width + GAP.across) - GAP.across + 2 * MARGIN;
  return { nodes: [...nodes.values()], links, width, height };
}

/** A call that closes a circle is marked `back`, and has no say in the columns. */
function assignColumns(nodes) {
  const order = [];
  const open = new Set();
  const visit = (node) => {
    if (node.column !== undefined) return;
    node.column = node.outside || !nodes[0].outside ? 0 : 1;
    open.add(node);
    for (const link of node.out) {
      link.back = open.has(link.to);
      visit(link.to);
    }
    open.delete(node);
    order.unshift(node);
  };
  nodes.forEach(visit);
  for (const node of order) {
    for (const { to, back } of node.out)
      if (!back) to.column = Math.max(to.column, node.column + 1);
  }
  const count = Math.max(...nodes.map((node) => node.column)) + 1;
  return Array.from({ length: count }, (_, n) => nodes.filter((node) => node.column === n));
}

/** From left to right, with a lane in each column between, so that no line runs behind a node. */
function thread({ from, to, back }, columns) {
  if (from === to) return [from];
  const [left, right] = back ? [to, from] : [from, to];
  const points = [left];
  for (let column = left.column + 1; column < right.column; column += 1) {
    points.push({ column, near: [], height: LANE });
    columns[column].push(points.at(-1));
  }
  points.push(right);
  points.slice(1).forEach((point, n) => {
    point.near.push(points[n]);
    points[n].near.push(point);
  });
  return points;
}

/** Sweeps to and fro, sorting each column by where its neighbours are. Gives the height. */
function arrange(columns) {
  const tall = (column) => column.reduce((sum, each) => sum + each.height + GAP.down, -GAP.down);
  const height = Math.max(...columns.map(tall)) + 2 * MARGIN;
  const place = (column) => {
    let top = (height - tall(column)) / 2;
    for (const each of column) {
      each.x = MARGIN + NODE.width / 2 + each.column * (NODE.width + GAP.across);
      each.y = top + each.height / 2;
      top += each.height + GAP.down;
    }
  };
  columns.forEach(place);
  for (const side of [-1, 1, -1, 1, -1]) {
    for (const column of side < 0 ? columns : columns.toReversed()) {
      for (const each of column) {
        const near = each.near.filter((other) => other.column === each.column + side);
        each.pull = near.length
          ? near.reduce((sum, other) => sum + other.y, 0) / near.length
          : each.y;
      }
      place(column.sort((a, b) => a.pull - b.pull));
    }
  }
  return height;
}
