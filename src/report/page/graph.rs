//! Lays out one graph with dagre (Sugiyama's layered method), after collapsing its repeated layers.

use super::repeats::{kept_positions, representatives};
use crate::report::terminal::clipped;
use dagre::graph::GraphOptions;
use dagre::{EdgeLabel, LayoutOptions, NodeLabel, Ranker};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use tg_ir::spelling::printable;
use unicode_width::UnicodeWidthStr;

/// No more boxes are drawn than this, after collapsing.
const MAX_BOXES: usize = 1200;
/// An edge across more boxes of the listing than this is left out of the layout, where it would take a column of its
/// own all the way, and is drawn only when one of its ends is selected.
const MAX_EDGE_SPAN: usize = 48;
const MAX_CAPTION_WIDTH: usize = 46;

// In pixels. The page sets the text in a monospaced font to match.
const CHARACTER_WIDTH: f64 = 6.7;
const BOX_PADDING: f64 = 20.0;
const BOX_HEIGHT: f64 = 38.0;

/// A node of the graph to draw. Those with equal signatures may be instances of one.
pub struct DrawableNode {
    pub signature: u64,
    pub operands: Vec<usize>,
}

/// How a node is shown.
pub struct Caption {
    pub title: String,
    /// One for each pass that shares the drawing.
    pub details: Vec<String>,
    /// The class of its box: `source`, `compute` or `collective`.
    pub kind: &'static str,
    pub site: usize,
}

impl Caption {
    /// With its texts escaped, and cut to fit a box.
    fn fitted(mut self) -> Self {
        for text in self.details.iter_mut().chain([&mut self.title]) {
            *text = clipped(&printable(text), MAX_CAPTION_WIDTH);
        }
        self
    }

    fn box_width(&self) -> f64 {
        let characters = self.details.iter().chain([&self.title]).map(|text| text.width()).max().unwrap_or(0);
        (characters as f64 * CHARACTER_WIDTH + BOX_PADDING).round()
    }
}

/// The nodes that are present, with their indices. Each that has no operands is moved to just before its first use, so
/// that a layer's weights are inside the stretch that repeats.
fn listing(nodes: &[Option<DrawableNode>]) -> Vec<(usize, &DrawableNode)> {
    let used: BTreeSet<usize> = nodes.iter().flatten().flat_map(|node| node.operands.iter().copied()).collect();
    let mut listing = Vec::new();
    let mut is_listed = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        let Some(node) = node else { continue };
        if node.operands.is_empty() && used.contains(&index) {
            continue;
        }
        for &next in node.operands.iter().chain([&index]) {
            if let Some(next_node) = &nodes[next]
                && !is_listed[next]
            {
                is_listed[next] = true;
                listing.push((next, next_node));
            }
        }
    }
    listing
}

/// A box of the drawing, which stands for all instances of a node.
struct CollapsedNode {
    /// The index of the first instance.
    node: usize,
    instances: usize,
}

struct CollapsedGraph {
    boxes: Vec<CollapsedNode>,
    /// From one box to another.
    edges: BTreeSet<(usize, usize)>,
    node_count: usize,
    /// How many boxes there was no room for.
    omitted: usize,
}

impl CollapsedGraph {
    fn new(nodes: &[Option<DrawableNode>]) -> Self {
        let listing = listing(nodes);
        let signatures: Vec<u64> = listing.iter().map(|(_, node)| node.signature).collect();
        let representatives = representatives(&signatures);
        let mut drawn = kept_positions(&representatives);
        let omitted = drawn.len().saturating_sub(MAX_BOXES);
        drawn.truncate(MAX_BOXES);

        let mut boxes = Vec::new();
        for &position in &drawn {
            let (node, _) = listing[position];
            boxes.push(CollapsedNode { node, instances: 0 });
        }
        let mut box_of_node = vec![None; nodes.len()];
        for (&(index, _), representative) in listing.iter().zip(&representatives) {
            if let Ok(box_index) = drawn.binary_search(representative) {
                box_of_node[index] = Some(box_index);
                boxes[box_index].instances += 1;
            }
        }
        let mut edges = BTreeSet::new();
        for &(index, node) in &listing {
            for &operand in &node.operands {
                if let (Some(from), Some(to)) = (box_of_node[operand], box_of_node[index]) {
                    edges.insert((from, to));
                }
            }
        }
        Self { boxes, edges, node_count: listing.len(), omitted }
    }
}

type DagreGraph = dagre::graph::Graph<NodeLabel, EdgeLabel>;

/// Boxes are named by their indices.
fn lay_out(captions: &[Caption], edges: &[(usize, usize)]) -> DagreGraph {
    let mut graph = DagreGraph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
    for (index, caption) in captions.iter().enumerate() {
        let label = NodeLabel { width: caption.box_width(), height: BOX_HEIGHT, ..NodeLabel::default() };
        graph.set_node(index.to_string(), Some(label));
    }
    for (from, to) in edges {
        graph.set_edge(from.to_string(), to.to_string(), Some(EdgeLabel::default()), None);
    }
    if !captions.is_empty() {
        let options = LayoutOptions {
            nodesep: 36.0,
            edgesep: 10.0,
            ranksep: 22.0,
            ranker: Ranker::NetworkSimplex,
            ..LayoutOptions::default()
        };
        dagre::layout(&mut graph, Some(options));
    }
    graph
}

fn whole_pixels(pixels: f64) -> i64 {
    pixels.round() as i64
}

/// The drawing of the nodes that are present, each of which comes after its operands. `caption` takes a node's index.
pub fn draw(nodes: &[Option<DrawableNode>], caption: impl Fn(usize) -> Caption) -> Value {
    let CollapsedGraph { boxes, edges, node_count, omitted } = CollapsedGraph::new(nodes);
    // An edge from one instance of a layer to the next runs backwards, and is treated as a long one.
    let (near_edges, far_edges): (Vec<_>, Vec<_>) =
        edges.into_iter().partition(|&(from, to)| from < to && to - from <= MAX_EDGE_SPAN);
    let captions: Vec<Caption> = boxes.iter().map(|collapsed| caption(collapsed.node).fitted()).collect();
    let graph = lay_out(&captions, &near_edges);

    let mut boxes_json = Vec::new();
    for (index, caption) in captions.iter().enumerate() {
        let Some(placed) = graph.node(&index.to_string()) else { continue };
        boxes_json.push(json!({
            "x": placed.x.map_or(0, whole_pixels),
            "y": placed.y.map_or(0, whole_pixels),
            "width": whole_pixels(placed.width),
            "kind": caption.kind,
            "site": caption.site,
            "count": boxes[index].instances,
            "title": caption.title,
            "details": caption.details,
        }));
    }
    let mut polylines: Vec<Vec<i64>> = Vec::new();
    for (from, to) in near_edges {
        let points = graph.edge(&from.to_string(), &to.to_string(), None).into_iter().flat_map(|edge| &edge.points);
        polylines.push(points.flat_map(|point| [point.x, point.y]).map(whole_pixels).collect());
    }
    json!({
        "nodes": boxes_json,
        "height": BOX_HEIGHT,
        "edges": polylines,
        "far": far_edges,
        "total": node_count,
        "omitted": omitted,
    })
}
