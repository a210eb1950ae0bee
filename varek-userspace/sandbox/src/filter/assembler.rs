//! Writes classic BPF from the last instruction to the first, so that every jump's target is already known.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use varek_checker::filter::Instruction;

/// Where to go next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The instruction with this many after it.
    At(usize),
    /// Any instruction that returns this.
    Return(u32),
}

#[derive(Default)]
pub struct Assembler {
    reversed: Vec<Instruction>,
    /// Instructions that stand for a target: returns, and long jumps.
    stand_ins: Vec<(Target, usize)>,
}

/// A branch skips at most 255 instructions, and its other arm may yet put one more in between.
const REACH: usize = 254;

impl Assembler {
    /// Loads a word of `struct seccomp_data`, then goes on with the instruction written last.
    pub fn load(&mut self, offset: usize) -> Target {
        Target::At(self.push(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0))
    }

    pub fn and(&mut self, mask: u32) -> Target {
        Target::At(self.push(BPF_ALU | BPF_AND, mask, 0, 0))
    }

    pub fn branch(&mut self, comparison: u32, operand: u32, if_true: Target, if_false: Target) -> Target {
        let (if_true, if_false) = (self.within_reach(if_true), self.within_reach(if_false));
        let (if_true, if_false) = (self.distance(if_true) as u8, self.distance(if_false) as u8);
        Target::At(self.push(BPF_JMP | comparison, operand, if_true, if_false))
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        self.reversed.reverse();
        self.reversed
    }

    fn within_reach(&mut self, target: Target) -> usize {
        let nearest = match (self.stand_ins.iter().rfind(|(stands_for, _)| *stands_for == target), target) {
            (Some(&(_, place)), _) | (None, Target::At(place)) => Some(place),
            (None, Target::Return(_)) => None,
        };
        if let Some(place) = nearest.filter(|&place| self.distance(place) <= REACH) {
            return place;
        }
        let place = match target {
            Target::At(far) => self.push(BPF_JMP | BPF_JA, self.distance(far) as u32, 0, 0),
            Target::Return(answer) => self.push(BPF_RET, answer, 0, 0),
        };
        self.stand_ins.push((target, place));
        place
    }

    fn distance(&self, place: usize) -> usize {
        self.reversed.len() - place - 1
    }

    fn push(&mut self, code: u32, operand: u32, if_true: u8, if_false: u8) -> usize {
        self.reversed.push(Instruction { code: code as u16, if_true, if_false, operand });
        self.reversed.len() - 1
    }
}
