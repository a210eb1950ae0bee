//! The terms in which a seccomp filter is described.

/// What a filter must do. Any other call, and any call of another architecture, gets `ENOSYS`.
#[derive(Clone, Copy, Debug)]
pub struct Description<'a> {
    /// The `AUDIT_ARCH_*` value.
    pub architecture: u32,
    /// In rising order of number.
    pub calls: &'a [Call],
    /// Respells open flags, as a placement has them, for this architecture.
    pub native_open_flags: fn(u32) -> u32,
}

/// One system call. The first case that holds decides.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub name: &'static str,
    pub number: u32,
    pub cases: &'static [Case],
    pub otherwise: Treatment,
}

/// A treatment for the calls that pass all of the tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case(pub &'static [Test], pub Treatment);

/// Holds when `(word & mask == value) == equal`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub word: Word,
    pub mask: u32,
    pub value: u32,
    pub equal: bool,
}

/// Half of an argument, counted from 0. The kernel ignores the high half of an `int`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Low(u8),
    High(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Allow,
    /// Fail with this errno.
    Refuse(i32),
    /// To the mediator if the placement sends the class there, and otherwise on to the kernel.
    Route(Class),
}

/// The kinds of call that can reach the mediator; all but `Trace` are fields of a placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Open(OpenFlags),
    Change,
    Lookup,
    Probe,
    Launch,
    Mapping,
    Connect,
    Bind,
    Send,
    Signal,
    /// `ptrace`: always routed, so that its refusal can be reported.
    Trace,
}

/// Where an open's flags are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenFlags {
    Argument(u8),
    /// Implied by the call, and spelt as in a placement.
    Fixed(u32),
}

impl Call {
    /// How the call is treated with these arguments.
    pub fn treatment(&self, arguments: [u64; 6]) -> Treatment {
        let holds = |test: &Test| {
            let word = match test.word {
                Word::Low(argument) => arguments[usize::from(argument)] as u32,
                Word::High(argument) => (arguments[usize::from(argument)] >> 32) as u32,
            };
            (word & test.mask == test.value) == test.equal
        };
        self.cases.iter().find(|case| case.0.iter().all(holds)).map_or(self.otherwise, |case| case.1)
    }

    /// The class under which some form of this call can reach the mediator.
    pub fn class(&self) -> Option<Class> {
        self.cases.iter().map(|case| case.1).chain([self.otherwise]).find_map(|treatment| match treatment {
            Treatment::Route(class) => Some(class),
            _ => None,
        })
    }
}
