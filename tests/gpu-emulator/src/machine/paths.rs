//! Divergence within a warp.
//!
//! A path is a set of lanes at one instruction. The path that is furthest behind runs first, and paths that meet
//! merge, which reconverges structured code. Where it does not, an instruction that needs more lanes parks its path
//! until they come.

use super::Mask;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathState {
    Ready,
    /// At an instruction that needs lanes of other paths.
    Parked,
    /// Has waited in vain, and lets the other paths and warps run first.
    Yielded,
}

#[derive(Debug, Clone, Copy)]
pub struct Path {
    pub next: usize,
    pub mask: Mask,
    pub state: PathState,
}

#[derive(Debug, Default)]
pub struct Paths {
    /// In order of `next`, with no two equal.
    paths: Vec<Path>,
}

impl Paths {
    pub fn add(&mut self, next: usize, mask: Mask, state: PathState) {
        if mask == 0 {
            return;
        }
        match self.paths.binary_search_by_key(&next, |path| path.next) {
            Ok(index) => {
                self.paths[index] = Path { next, mask: mask | self.paths[index].mask, state: PathState::Ready }
            }
            Err(index) => self.paths.insert(index, Path { next, mask, state }),
        }
    }

    /// Removes the path to run next. Also returns the instruction at which it would meet another.
    pub fn take_ready(&mut self) -> Option<(Path, Option<usize>)> {
        let index = self.paths.iter().position(|path| path.state == PathState::Ready)?;
        Some((self.paths.remove(index), self.paths.get(index).map(|ahead| ahead.next)))
    }

    pub fn wake(&mut self, state: PathState) {
        self.paths.iter_mut().filter(|path| path.state == state).for_each(|path| path.state = PathState::Ready);
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// A parked path, if all are parked and so none can ever move.
    pub fn stuck(&self) -> Option<Path> {
        self.paths.first().copied().filter(|_| self.paths.iter().all(|path| path.state == PathState::Parked))
    }
}
