"use strict";
// DOM helpers. A string child always becomes a text node, so a class label cannot inject markup.

const getElement = (id) => document.getElementById(id);

// Children may be nested arrays. `false` and `null` are skipped.
function populateElement(element, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(3).filter((child) => child !== false && child !== null));
  return element;
}

function createHtml(tag, className, ...children) {
  return populateElement(document.createElement(tag), { class: className }, children);
}

function createSvg(tag, attributes, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const renderNote = (tag, text) => createHtml(tag, "note", text);

function copyAttributes(element, source) {
  for (const name of element.getAttributeNames()) {
    if (!source.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (element.getAttribute(name) === value) continue;
    // The content security policy allows an inline style only through the CSS object model.
    if (name === "style") element.style.cssText = value;
    else element.setAttribute(name, value);
  }
}

// Make the children of `element` equal to those of `source`, and keep each node whose index and type are unchanged.
function copyChildren(element, source) {
  const sourceNodes = [...source.childNodes];
  for (const [index, sourceNode] of sourceNodes.entries()) {
    const node = element.childNodes[index];
    if (!node) {
      element.append(sourceNode);
    } else if (node.nodeName !== sourceNode.nodeName) {
      node.replaceWith(sourceNode);
    } else if (node.nodeType === Node.ELEMENT_NODE) {
      copyAttributes(node, sourceNode);
      copyChildren(node, sourceNode);
    } else if (node.data !== sourceNode.data) {
      node.data = sourceNode.data;
    }
  }
  while (element.childNodes.length > sourceNodes.length) element.lastChild.remove();
}

// Update an element in place, so that the focus, scroll positions and a selection of unchanged text persist.
function updateElement(id, ...children) {
  copyChildren(getElement(id), createHtml("div", "", ...children));
}
