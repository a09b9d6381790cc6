//! Runs a plan that has no code, by the meaning of its nests. It tests the passes apart from the back ends and the
//! runtime, and is quick enough for thousands of programs.

use std::collections::{HashMap, VecDeque};
use tg_ir::plan::{ArenaAddress, InstructionKind, LibraryCall, LibraryOp, Plan, Port, UnrolledInstruction};
use tg_ir::tensor::Tensor;
use tg_ir::types::Scalar;

pub struct Machine<'a> {
    plan: &'a Plan,
    arenas: Vec<Vec<u8>>,
}

/// Where each byte of a shard is in its arena.
type Places<'a> = Box<dyn Iterator<Item = usize> + 'a>;

fn stored_places(plan: &Plan, rank: usize, number: usize) -> Places<'_> {
    let (program, size) = (plan.program(rank), plan.storage[number].port.ty.dtype.size() as usize);
    let start = program.storage[number] as usize;
    match program.prepacked.get(&tg_ir::ids::StorageId::new(number)) {
        Some(panels) => Box::new(panels.offsets().flat_map(move |at| (start + at as usize * size..).take(size))),
        None => Box::new(start..),
    }
}

impl<'a> Machine<'a> {
    /// Unwritten memory reads as NaN.
    pub fn new(plan: &'a Plan, storage: &[Tensor]) -> Self {
        let arenas = (0..plan.ranks.len()).map(|rank| {
            let mut arena = vec![0xff; plan.program(rank).arena.0 as usize];
            let table: Vec<u8> = plan.ranks[rank].table.iter().flat_map(|word| word.to_le_bytes()).collect();
            arena[plan.program(rank).table as usize..][..table.len()].copy_from_slice(&table);
            arena
        });
        let mut machine = Self { plan, arenas: arenas.collect() };
        for (number, tensor) in storage.iter().enumerate() {
            machine.scatter(&plan.storage[number].port, tensor, |rank| stored_places(plan, rank, number));
        }
        machine
    }

    /// The bytes of the whole tensor that a rank holds, in its own order.
    fn held(&self, port: &Port, rank: usize) -> Vec<usize> {
        let (mut bytes, size) = (Vec::new(), port.ty.dtype.size());
        if let Some(shard) = port.shard(&self.plan.mesh, rank) {
            shard.for_each_run(|run| bytes.extend((run.start * size) as usize..(run.end * size) as usize));
        }
        bytes
    }

    fn scatter(&mut self, port: &Port, tensor: &Tensor, places: impl Fn(usize) -> Places<'a>) {
        for rank in 0..self.arenas.len() {
            for (at, byte) in places(rank).zip(self.held(port, rank)) {
                self.arenas[rank][at] = tensor.bytes[byte];
            }
        }
    }

    /// For each rank, the whole tensor with that rank's own copy of what it holds.
    fn replicas(&self, port: &Port, places: impl Fn(usize) -> Places<'a>) -> Vec<Tensor> {
        let mut whole = Tensor { ty: port.ty.clone(), bytes: vec![0xff; port.ty.bytes().0 as usize] };
        let mut overlay = |rank: usize| {
            places(rank).zip(self.held(port, rank)).for_each(|(at, byte)| whole.bytes[byte] = self.arenas[rank][at]);
            whole.clone()
        };
        (0..self.arenas.len()).for_each(|rank| _ = overlay(rank));
        (0..self.arenas.len()).map(overlay).collect()
    }

    /// The replicas of each output, and then of each stored tensor.
    pub fn call(&mut self, entry: usize, inputs: &[Tensor]) -> Vec<Vec<Tensor>> {
        let (plan, signature) = (self.plan, &self.plan.entries[entry]);
        let procedure = |rank: usize| &plan.program(rank).procedures[entry];
        for (number, tensor) in inputs.iter().enumerate() {
            self.scatter(&signature.inputs[number], tensor, |rank| Box::new(procedure(rank).inputs[number] as usize..));
        }
        let mut mail: HashMap<(usize, usize), VecDeque<Vec<u8>>> = HashMap::new();
        let mut progress = vec![Progress::default(); self.arenas.len()];
        let lines: Vec<Vec<UnrolledInstruction>> =
            (0..progress.len()).map(|rank| procedure(rank).unrolled(None, |_| true)).collect();
        while (0..progress.len()).any(|rank| progress[rank].next < lines[rank].len()) {
            let before = progress.clone();
            for (rank, progress) in progress.iter_mut().enumerate() {
                while let Some(line) = lines[rank].get(progress.next)
                    && self.step(rank, line, progress, &mut mail)
                {
                    progress.advance();
                }
            }
            assert_ne!(before, progress, "deadlock");
        }
        let outputs = signature
            .outputs
            .iter()
            .enumerate()
            .map(|(at, port)| self.replicas(port, |rank| Box::new(procedure(rank).outputs[at] as usize..)));
        let stored = plan
            .storage
            .iter()
            .enumerate()
            .map(|(at, stored)| self.replicas(&stored.port, |rank| stored_places(plan, rank, at)));
        outputs.chain(stored).collect()
    }

    /// Whether the action could be finished.
    fn step(
        &mut self,
        rank: usize,
        line: &UnrolledInstruction,
        progress: &mut Progress,
        mail: &mut HashMap<(usize, usize), VecDeque<Vec<u8>>>,
    ) -> bool {
        let (plan, arena) = (self.plan, &mut self.arenas[rank]);
        let range = |place: &ArenaAddress, bytes: u64| {
            let start = place.resolve(&plan.ranks[rank].table, line.bases) as usize;
            start..start + bytes as usize
        };
        let read_count = |arena: &[u8], place: &ArenaAddress, number: usize| {
            i32::from_le_bytes(arena[range(place, 0).start + 4 * number..][..4].try_into().unwrap())
        };
        let has_sent = &mut progress.has_sent;
        match &*line.kind {
            InstructionKind::While { condition, length, most_rounds } => {
                if read_count(arena, condition, 0) == 0 {
                    progress.next += length;
                    progress.rounds = 0;
                } else {
                    progress.open_loop = Some(progress.next..progress.next + length + 1);
                    progress.rounds += 1;
                    assert!(progress.rounds <= *most_rounds, "the loop would be cut short");
                }
            }
            InstructionKind::Library(call) if let Some(rows) = call.ragged => {
                let group = plan.mesh.group(rank, &call.axes);
                let shard = (call.elements * call.dtype.size()) as usize;
                let row = (rows.row_elements * call.dtype.size()) as usize;
                for (number, &peer) in group.iter().enumerate().filter(|_| !*has_sent) {
                    let sent = &arena[range(&call.from, 0).start + number * shard..][..shard];
                    let length = read_count(arena, &rows.counts, number) as usize * row;
                    mail.entry((rank, peer)).or_default().push_back(sent[..length].into());
                }
                *has_sent = true;
                if group.iter().any(|&peer| mail.get(&(peer, rank)).is_none_or(VecDeque::is_empty)) {
                    return false;
                }
                for (number, &peer) in group.iter().enumerate() {
                    let message = mail.get_mut(&(peer, rank)).unwrap().pop_front().unwrap();
                    let length = read_count(arena, &rows.counts, group.len() + number) as usize * row;
                    let received = &mut arena[range(&call.to, 0).start + number * shard..][..shard];
                    // An empty slot may hold anything, so it gets NaN.
                    received.fill(0xff);
                    received[..length].copy_from_slice(&message);
                }
            }
            InstructionKind::Record(_) | InstructionKind::Wait(_) => {}
            InstructionKind::Call { .. } => unreachable!("every routine is inlined"),
            InstructionKind::Library(call) => {
                let group = plan.mesh.group(rank, &call.axes);
                let [read, written] = call.extents(group.len());
                for &peer in group.iter().filter(|_| !*has_sent) {
                    mail.entry((rank, peer)).or_default().push_back(arena[range(&call.from, read.0)].into());
                }
                *has_sent = true;
                if group.iter().any(|&peer| mail.get(&(peer, rank)).is_none_or(VecDeque::is_empty)) {
                    return false;
                }
                let operands = group.iter().map(|&peer| mail.get_mut(&(peer, rank)).unwrap().pop_front().unwrap());
                let result = library(call, plan.mesh.group_rank(rank, &call.axes), operands.collect());
                arena[range(&call.to, written.0)].copy_from_slice(&result);
            }
            InstructionKind::Copy { from, to, bytes } => arena.copy_within(range(from, bytes.0), range(to, 0).start),
            InstructionKind::Launch { kernel, buffers } => {
                let nest = &plan.kernels[kernel.index()].nest;
                let all: Vec<_> = nest.arguments().collect();
                let bytes =
                    |number: usize| range(&buffers[number], all[number].0.elements * all[number].0.dtype.size());
                let read = |(number, buffer): (usize, tg_ir::kernel::KernelBuffer)| {
                    arena[bytes(number)]
                        .chunks(buffer.dtype.size() as usize)
                        .map(|element| Scalar::read(buffer.dtype, element))
                        .collect()
                };
                let mut elements: Vec<Vec<Scalar>> = all.iter().map(|it| it.0).enumerate().map(read).collect();
                nest.evaluate(&mut elements);
                for number in (0..all.len()).filter(|&number| all[number].1) {
                    let dtype = all[number].0.dtype;
                    let places = arena[bytes(number)].chunks_mut(dtype.size() as usize);
                    places.zip(&elements[number]).for_each(|(place, element)| element.write(dtype, place));
                }
            }
            InstructionKind::Exchange(exchange) => {
                let peer = |transfer: &tg_ir::plan::Transfer| transfer.peer.rank(&plan.mesh, rank, &exchange.axes);
                for send in exchange.sends.iter().filter(|_| !*has_sent) {
                    mail.entry((rank, peer(send)))
                        .or_default()
                        .push_back(arena[range(&send.address, send.bytes.0)].into());
                }
                *has_sent = true;
                let expected = |from: usize| exchange.receives.iter().filter(|receive| peer(receive) == from).count();
                if exchange
                    .receives
                    .iter()
                    .map(peer)
                    .any(|from| mail.get(&(from, rank)).map_or(0, VecDeque::len) < expected(from))
                {
                    return false;
                }
                for receive in &exchange.receives {
                    let message = mail.get_mut(&(peer(receive), rank)).unwrap().pop_front().unwrap();
                    arena[range(&receive.address, receive.bytes.0)].copy_from_slice(&message);
                }
            }
        }
        true
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    next: usize,
    /// Whether that exchange has made its sends.
    has_sent: bool,
    open_loop: Option<std::ops::Range<usize>>,
    rounds: u64,
}

impl Progress {
    fn advance(&mut self) {
        self.next += 1;
        self.has_sent = false;
        if let Some(ended) = self.open_loop.take_if(|open| open.end == self.next) {
            self.next = ended.start;
        }
    }
}

/// What a library call gives `member`, by its definition.
fn library(call: &LibraryCall, member: usize, operands: Vec<Vec<u8>>) -> Vec<u8> {
    let (element, share) = (call.dtype.size() as usize, (call.elements * call.dtype.size()) as usize);
    let is_cut = matches!(call.operation, LibraryOp::ReduceScatter | LibraryOp::AllToAll);
    let parts: Vec<&[u8]> =
        operands.iter().map(|all| &all[if is_cut { member * share } else { 0 }..][..share]).collect();
    if !call.operation.reduces() {
        return parts.concat();
    }
    let mut result = vec![0; share];
    for at in (0..share).step_by(element) {
        let sum = parts.iter().map(|part| Scalar::read(call.dtype, &part[at..][..element]).as_f64()).sum();
        Scalar::Float(sum).cast(call.dtype).write(call.dtype, &mut result[at..][..element]);
    }
    result
}
