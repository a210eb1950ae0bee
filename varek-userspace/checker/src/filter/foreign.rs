//! Checks a seccomp program that a container's runtime compiled.
//!
//! Such a program asks other questions than the description does, so they cannot count as unrelated. Here the input
//! is split one bit at a time, until each comparison has a single answer. The program may refuse more than the
//! description does, since a runtime's library does not know the newest calls, and may refuse with any error.

use super::*;

const IF_ABOVE: u16 = 0x25;
const MAX_FOREIGN_STEPS: u32 = 20 * MAX_STEPS;

const KILL_PROCESS: u32 = 0x8000_0000;
const KILL_THREAD: u32 = 0;
/// Gives `ENOSYS` unless a tracer has asked for these stops. No confined process can trace.
const TRACE: u32 = 0x7ff0_0000;

/// Accepts a program that lets a call go on, or sends it to the mediator, only where the description does the same.
pub fn check_foreign(program: &[Instruction], description: &Description, placement: &Placement) -> Checked {
    let mut walk = Walk { program, description, placement, answers: Vec::new(), steps: 0, known: None };
    walk.run_foreign(0, None, Known::default())
}

/// For each word of the input: the bits that are settled, and their values.
#[derive(Clone, Copy, Default)]
pub(super) struct Known([(u32, u32); 16]);

impl Known {
    pub fn answer(&self, question: Question) -> Result<bool, Question> {
        let (settled, value) = self.0[question.offset as usize / 4];
        if question.value & !question.mask != 0 || (value ^ question.value) & question.mask & settled != 0 {
            return Ok(false);
        }
        if question.mask & !settled == 0 { Ok(true) } else { Err(question) }
    }

    /// Is the masked word at least `value`?
    fn reaches(&self, question: Question) -> Result<bool, Question> {
        let (settled, value) = self.0[question.offset as usize / 4];
        let [least, most] = [value, value | !settled].map(|word| word & question.mask >= question.value);
        if least == most { Ok(least) } else { Err(question) }
    }

    /// Both ways to settle the highest open bit of a question that has no answer yet.
    fn halves(&self, question: Question) -> [Self; 2] {
        let word = question.offset as usize / 4;
        let (settled, value) = self.0[word];
        let bit = 1 << (question.mask & !settled).ilog2();
        [0, bit].map(|set| {
            let mut half = *self;
            half.0[word] = (settled | bit, value | set);
            half
        })
    }
}

impl Walk<'_> {
    fn run_foreign(&mut self, mut at: usize, mut held: Held, known: Known) -> Checked {
        loop {
            self.steps += 1;
            if self.steps > MAX_FOREIGN_STEPS {
                return Err(FilterRejected::TooComplex);
            }
            let instruction = self.program.get(at).ok_or(FilterRejected::Unsupported(at))?;
            let Instruction { code, if_true, if_false, operand } = *instruction;
            let (offset, mask) = held.unwrap_or_default();
            let asked = |mask, value| Question { offset, mask, value };
            let skip = |is_taken| usize::from(if is_taken { if_true } else { if_false });
            let skipped = match (code, held) {
                (RETURN, _) => match self.tolerates(at, operand, known) {
                    Ok(verdict) => return verdict,
                    Err(open) => Err(open),
                },
                (LOAD, _) if operand < 64 && operand % 4 == 0 => {
                    held = Some((operand, u32::MAX));
                    Ok(0)
                }
                (AND, Some(_)) => {
                    held = Some((offset, mask & operand));
                    Ok(0)
                }
                (JUMP, _) => Ok(operand as usize),
                (IF_EQUAL, Some(_)) => known.answer(asked(mask, operand)).map(skip),
                (IF_ANY_BIT, Some(_)) => {
                    known.answer(asked(mask & operand, 0)).map(|is_clear| skip(!is_clear))
                }
                (IF_AT_LEAST, Some(_)) => known.reaches(asked(mask, operand)).map(skip),
                (IF_ABOVE, Some(_)) => operand
                    .checked_add(1)
                    .map_or(Ok(false), |least| known.reaches(asked(mask, least)))
                    .map(skip),
                _ => return Err(FilterRejected::Unsupported(at)),
            };
            match skipped {
                Ok(skipped) => at = (at + 1).saturating_add(skipped),
                Err(open) => {
                    return known
                        .halves(open)
                        .into_iter()
                        .try_for_each(|half| self.run_foreign(at, held, half));
                }
            }
        }
    }

    /// Judges an answer, or says what must be settled first.
    fn tolerates(&mut self, at: usize, answer: u32, known: Known) -> Result<Checked, Question> {
        let (action, errno) = (answer & 0xffff_0000, answer & 0xffff);
        if matches!((action, errno), (KILL_PROCESS | KILL_THREAD | TRACE, _) | (ERRNO, 1..)) {
            return Ok(Ok(()));
        }
        let (_, number) = known.0[NUMBER as usize / 4];
        known.answer(Question { offset: NUMBER, mask: u32::MAX, value: number })?;
        self.known = Some(known);
        Ok(match self.description.calls.iter().find(|call| call.number == number) {
            Some(call) if self.expected(call)? == answer => Ok(()),
            call => Err(FilterRejected::WrongAnswer {
                at,
                call: call.map_or("an unknown call", |it| it.name),
                answer,
            }),
        })
    }
}
