/** Renders the server's tree of styled text. */

import { createButton, createElement } from "./dom.js";

/** @import { TextNode } from "./types.js" */

const TAGS = /** @type {const} */ ({
  bold: "strong",
  italic: "em",
  strike: "s",
  code: "code",
  quote: "blockquote",
  heading: "h2",
});

/**
 * @param {TextNode[]} nodes
 * @returns {(Node | string)[]}
 */
export function renderText(nodes) {
  return nodes.map((node) => {
    if (typeof node === "string") return node;
    switch (node.style) {
      case "block":
        return renderCodeBlock(node.language, node.code);
      case "table":
        return renderTable(node.rows);
      case "link": {
        const properties = { href: node.url, title: node.url, target: "_blank", rel: "noreferrer" };
        return createElement("a", properties, renderText(node.children));
      }
      default:
        return createElement(TAGS[node.style], {}, renderText(node.children));
    }
  });
}

/**
 * @param {TextNode[]} nodes
 * @returns {string} The text without its styles.
 */
export function flattenText(nodes) {
  const parts = nodes.map((node) => {
    if (typeof node === "string") return node;
    if (node.style === "block") return `${node.code}\n`;
    return node.style === "table" ? `${node.rows.flat().join(" ")}\n` : flattenText(node.children);
  });
  return parts.join("");
}

/**
 * @param {string} language
 * @param {string} code
 * @returns {HTMLElement}
 */
function renderCodeBlock(language, code) {
  const lines = language === "diff" ? code.split(/(?<=\n)/).map(renderDiffLine) : [code];
  const pre = createElement("pre", {}, lines);
  const copyButton = createButton("Copy", "small", async (button) => {
    try {
      await navigator.clipboard.writeText(code);
      button.textContent = "Copied";
    } catch {
      // Plain HTTP origins have no clipboard access.
      getSelection()?.selectAllChildren(pre);
      button.textContent = "Selected";
    }
  });
  return createElement("div", { className: "code-block" }, [pre, copyButton]);
}

/**
 * @param {string} line
 * @returns {Node | string}
 */
function renderDiffLine(line) {
  if (line.startsWith("+")) return createElement("ins", {}, [line]);
  return line.startsWith("-") ? createElement("del", {}, [line]) : line;
}

/**
 * @param {string[][]} rows The first is the header.
 * @returns {HTMLElement}
 */
function renderTable(rows) {
  const tableRows = rows.map((row, index) => {
    const cells = row.map((cell) => createElement(index === 0 ? "th" : "td", {}, [cell]));
    return createElement("tr", {}, cells);
  });
  return createElement("div", { className: "table", tabIndex: 0 }, [createElement("table", {}, tableRows)]);
}
