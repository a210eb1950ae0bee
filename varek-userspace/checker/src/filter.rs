//! Checks a seccomp program against its description, for every architecture, call and argument.
//!
//! The program is run on unknown input. The call's number is tracked as a range; any other comparison is a
//! question, `word & mask == value`, and both answers are followed. At each `ret` the description is read under
//! the answers so far, and must give the same result. Questions count as unrelated, which can only add
//! impossible inputs to the real ones, so a wrong program is never accepted.

mod description;
mod foreign;

pub use description::*;
pub use foreign::check_foreign;
use varek_common::flags;
use varek_policy::Placement;

/// One classic BPF instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub code: u16,
    pub if_true: u8,
    pub if_false: u8,
    pub operand: u32,
}

/// A program that [`check`] has accepted.
#[derive(Debug)]
pub struct CheckedFilter(Vec<Instruction>);

impl CheckedFilter {
    pub fn instructions(&self) -> &[Instruction] {
        &self.0
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterRejected {
    #[error("the calls are not described once each, in order of number")]
    Unordered,
    #[error("instruction {0} is missing, or is not one that the checker follows")]
    Unsupported(usize),
    #[error("instruction {at} answers {answer:#x} to {call}, which the description does not")]
    WrongAnswer { at: usize, call: &'static str, answer: u32 },
    #[error("checking takes more than {MAX_STEPS} steps")]
    TooComplex,
}

const MAX_STEPS: u32 = 1_000_000;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

const ALLOW: u32 = 0x7fff_0000;
const NOTIFY: u32 = 0x7fc0_0000;
const ERRNO: u32 = 0x0005_0000;
const NO_SUCH_CALL: u32 = ERRNO | 38;

/// Offsets in a little-endian `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

pub fn check(
    program: Vec<Instruction>,
    description: &Description,
    placement: &Placement,
) -> Result<CheckedFilter, FilterRejected> {
    if !description.calls.is_sorted_by(|one, next| one.number < next.number) {
        return Err(FilterRejected::Unordered);
    }
    let mut walk =
        Walk { program: &program, description, placement, answers: Vec::new(), steps: 0, known: None };
    walk.run(0, None, (0, u32::MAX))?;
    Ok(CheckedFilter(program))
}

/// Is `word & mask == value`, for the word at `offset`?
#[derive(Clone, Copy, PartialEq, Eq)]
struct Question {
    offset: u32,
    mask: u32,
    value: u32,
}

/// The accumulator, once loaded: a word's offset, and the mask applied to it.
type Held = Option<(u32, u32)>;
/// The first and last call number that can reach an instruction.
type Numbers = (u32, u32);
type Checked = Result<(), FilterRejected>;

struct Walk<'a> {
    program: &'a [Instruction],
    description: &'a Description<'a>,
    placement: &'a Placement,
    answers: Vec<(Question, bool)>,
    steps: u32,
    /// For a foreign program, what stands in for `answers`.
    known: Option<foreign::Known>,
}

impl Walk<'_> {
    fn run(&mut self, at: usize, held: Held, numbers: Numbers) -> Checked {
        self.step()?;
        let instruction = self.program.get(at).ok_or(FilterRejected::Unsupported(at))?;
        let Instruction { code, if_true, if_false, operand } = *instruction;
        let target = |taken| at + 1 + usize::from(if taken { if_true } else { if_false });
        match (code, held) {
            (RETURN, _) => self.compare_all(at, operand, numbers),
            (LOAD, _) => self.run(at + 1, Some((operand, u32::MAX)), numbers),
            (JUMP, _) => self.run((at + 1).saturating_add(operand as usize), held, numbers),
            (AND, Some((offset, mask))) => self.run(at + 1, Some((offset, mask & operand)), numbers),
            (IF_EQUAL | IF_AT_LEAST, Some((NUMBER, u32::MAX))) => {
                let last_taken = if code == IF_EQUAL { operand } else { u32::MAX };
                let below = operand.checked_sub(1).map(|last| (0, last, false));
                let above = last_taken.checked_add(1).map(|first| (first, u32::MAX, false));
                for (first, last, taken) in
                    [below, Some((operand, last_taken, true)), above].into_iter().flatten()
                {
                    let part = (first.max(numbers.0), last.min(numbers.1));
                    if part.0 <= part.1 {
                        self.run(target(taken), held, part)?;
                    }
                }
                Ok(())
            }
            (IF_EQUAL, Some((offset, mask))) => self
                .follow(Question { offset, mask, value: operand }, |walk, yes| {
                    walk.run(target(yes), held, numbers)
                }),
            (IF_ANY_BIT, Some((offset, mask))) => {
                let all_clear = Question { offset, mask: mask & operand, value: 0 };
                self.follow(all_clear, |walk, yes| walk.run(target(!yes), held, numbers))
            }
            _ => Err(FilterRejected::Unsupported(at)),
        }
    }

    fn step(&mut self) -> Checked {
        self.steps += 1;
        if self.steps > MAX_STEPS { Err(FilterRejected::TooComplex) } else { Ok(()) }
    }

    /// Goes on under each answer that the question can still have.
    fn follow(&mut self, question: Question, mut next: impl FnMut(&mut Self, bool) -> Checked) -> Checked {
        if let Ok(answer) = self.answer(question) {
            return next(self, answer);
        }
        for answer in [true, false] {
            self.answers.push((question, answer));
            next(self, answer)?;
            self.answers.pop();
        }
        Ok(())
    }

    /// The answer on this path, or the question back if it is open.
    fn answer(&self, question: Question) -> Result<bool, Question> {
        if let Some(known) = &self.known {
            return known.answer(question);
        } else if question.mask == 0 {
            return Ok(question.value == 0);
        }
        self.answers.iter().find(|(asked, _)| *asked == question).map(|(_, answer)| *answer).ok_or(question)
    }

    fn compare_all(&mut self, at: usize, answer: u32, (first, last): Numbers) -> Checked {
        let calls = self.description.calls;
        let calls = &calls[calls.partition_point(|call| call.number < first)..];
        let calls = &calls[..calls.partition_point(|call| call.number <= last)];
        if calls.len() as u64 <= u64::from(last - first) && answer != NO_SUCH_CALL {
            return Err(FilterRejected::WrongAnswer { at, call: "an unknown call", answer });
        }
        calls.iter().try_for_each(|call| self.compare(at, answer, call))
    }

    fn compare(&mut self, at: usize, answer: u32, call: &Call) -> Checked {
        self.step()?;
        match self.expected(call) {
            Ok(expected) if expected == answer => Ok(()),
            Ok(_) => Err(FilterRejected::WrongAnswer { at, call: call.name, answer }),
            Err(open) => self.follow(open, |walk, _| walk.compare(at, answer, call)),
        }
    }

    fn expected(&self, call: &Call) -> Result<u32, Question> {
        if !self.answer(Question {
            offset: ARCHITECTURE,
            mask: u32::MAX,
            value: self.description.architecture,
        })? {
            return Ok(NO_SUCH_CALL);
        }
        Ok(match self.treatment(call)? {
            Treatment::Refuse(errno) => ERRNO | errno as u32,
            Treatment::Route(class) if self.is_routed(class)? => NOTIFY,
            Treatment::Route(_) | Treatment::Allow => ALLOW,
        })
    }

    fn treatment(&self, call: &Call) -> Result<Treatment, Question> {
        'cases: for Case(tests, treatment) in call.cases {
            for test in *tests {
                if self.matches(test.word, test.mask, test.value)? != test.equal {
                    continue 'cases;
                }
            }
            return Ok(*treatment);
        }
        Ok(call.otherwise)
    }

    fn matches(&self, word: Word, mask: u32, value: u32) -> Result<bool, Question> {
        let offset = match word {
            Word::Low(argument) => ARGUMENTS + 8 * u32::from(argument),
            Word::High(argument) => ARGUMENTS + 8 * u32::from(argument) + 4,
        };
        self.answer(Question { offset, mask, value })
    }

    fn is_routed(&self, class: Class) -> Result<bool, Question> {
        Ok(match class {
            Class::Open(source) => self.open_is_routed(source)?,
            Class::Change => self.placement.changes,
            Class::Lookup => self.placement.lookups,
            Class::Probe => self.placement.probes,
            Class::Launch => self.placement.launches,
            Class::Mapping => self.placement.mappings,
            Class::Connect => self.placement.connects,
            Class::Bind => self.placement.binds,
            Class::Send => self.placement.sends,
            Class::Signal => self.placement.signals,
            Class::Trace => true,
        })
    }

    fn open_is_routed(&self, source: OpenFlags) -> Result<bool, Question> {
        let native = self.description.native_open_flags;
        let matches = |mask, value| match source {
            OpenFlags::Argument(argument) => self.matches(Word::Low(argument), native(mask), native(value)),
            OpenFlags::Fixed(word) => Ok(word & mask == value),
        };
        if !matches(flags::PATH, 0)? {
            return Ok(false);
        }
        for class in &self.placement.opens {
            if matches(class.mask, class.value)? {
                return Ok(true);
            }
        }
        Ok(!matches(!flags::KNOWN, 0)? || matches(flags::ACCESS_MODE, flags::ACCESS_MODE)?)
    }
}
