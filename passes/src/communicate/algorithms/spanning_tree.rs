//! The tree down which one rank's data reaches the rest of its group.

/// How a rank gets the root's data.
#[derive(Clone, Copy, Debug)]
pub struct TreeEdge {
    pub parent: usize,
    /// The round in which the parent sends.
    pub round: usize,
}

#[derive(Clone, Debug)]
pub struct SpanningTree {
    root: usize,
    /// By the rank that it leads to. The root's means nothing.
    edges: Vec<TreeEdge>,
}

impl SpanningTree {
    /// The tree of the direct algorithm, from which the others start: the root sends to everyone in the first round.
    pub fn star(size: usize, root: usize) -> Self {
        Self { root, edges: vec![TreeEdge { parent: root, round: 0 }; size] }
    }

    pub fn set_parent(&mut self, child: usize, parent: usize, round: usize) {
        self.edges[child] = TreeEdge { parent, round };
    }

    pub fn edge_to(&self, rank: usize) -> TreeEdge {
        self.edges[rank]
    }

    /// Every rank but the root.
    pub fn receivers(&self) -> impl Iterator<Item = usize> {
        (0..self.edges.len()).filter(|&rank| rank != self.root)
    }

    /// `rank` and its ancestors, without the root.
    pub fn path_to_root(&self, rank: usize) -> impl Iterator<Item = usize> {
        let ancestors = std::iter::successors(Some(rank), |&child| Some(self.edges[child].parent));
        ancestors.take_while(|&ancestor| ancestor != self.root)
    }
}
