//! Keeping the hooks' named addresses in step with the resolver. See [`varek_common::named`].

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use varek_common::named::{Key, MAX_ENTRIES};
use varek_common::run::Ticket;

use super::book::{Book, Naming};
use crate::kernel::Kernel;
use crate::rules::Rules;
use crate::scribe::Scribe;

/// Past this, the mediator decides connects by name. The rest of the map is kept for denied names and for a reload.
const ROOMY: usize = MAX_ENTRIES / 4;
/// How many changes a naming outlives its entries by, for the record of a hook that was preempted.
const KEPT_CHANGES: usize = 16;

pub struct Books {
    kernel: Arc<Kernel>,
    scribe: Arc<Scribe>,
    proxied_ports: Vec<u16>,
    /// The agent's, and then each confined sub-agent's.
    current: Vec<Book>,
    /// The agent's under the policy that a reload is about to bring.
    staged: Option<Book>,
    /// The agent's.
    ticket: Ticket,
    held: HashMap<IpAddr, Naming>,
    retired: VecDeque<Vec<u32>>,
    last_naming: u32,
    last_book: u32,
    /// Names allow nothing any more.
    is_closed: bool,
    /// Some named address is not in the map.
    pub has_overflowed: bool,
}

impl Books {
    pub fn new(kernel: Arc<Kernel>, ticket: Ticket, scribe: Arc<Scribe>) -> io::Result<Self> {
        let rules = scribe.desk().rules.clone();
        let proxy = rules.recorded.settings.proxy.as_ref();
        let proxied_ports = proxy.map(|proxy| proxy.ports.clone()).unwrap_or_default();
        let confined = rules.confined.iter().map(|subject| (&subject.solver, &subject.checker));
        let subjects = [(&rules.solver, &rules.checker)].into_iter().chain(confined).zip(0..);
        let current = subjects
            .map(|((solver, checker), subject)| {
                Book::new(first_book(subject), solver, checker, &proxied_ports)
            })
            .collect::<io::Result<Vec<_>>>()?;
        direct(&kernel, Key::OTHER_TICKETS, first_book(0))?;
        scribe.desk().namings.kernel = Some(kernel.clone());
        Ok(Self {
            last_book: first_book(rules.confined.len() as u32),
            kernel,
            scribe,
            proxied_ports,
            current,
            staged: None,
            ticket,
            held: HashMap::new(),
            retired: VecDeque::new(),
            last_naming: 0,
            is_closed: false,
            has_overflowed: false,
        })
    }

    /// Call this before a resolution is recorded, since the audit holds a connect to its name's last two.
    pub fn catch_up(&mut self) {
        // A reload holds the ring while it waits for this thread, and drains it itself.
        if self.staged.is_none() {
            self.kernel.drain(&self.scribe);
            let forgotten = self.retired.drain(..self.retired.len().saturating_sub(KEPT_CHANGES));
            let namings = &mut self.scribe.desk().namings.names;
            forgotten.flatten().for_each(|number| _ = namings.remove(&number));
        }
    }

    /// Each address comes with all the names that now hold it.
    pub fn change(&mut self, changes: Vec<(IpAddr, Vec<String>)>) -> io::Result<()> {
        let mut retired = Vec::new();
        for (address, names) in changes {
            retired.extend(self.held.remove(&address).map(|old| old.number));
            if !names.is_empty() {
                self.last_naming += 1;
                let naming = Naming { number: self.last_naming, names: names.into() };
                self.scribe.desk().namings.names.insert(naming.number, naming.names.clone());
                self.held.insert(address, naming);
            }
            self.write(address)?;
        }
        self.retired.push_back(retired);
        Ok(())
    }

    /// From here on names can only refuse an address, since nothing keeps them fresh.
    pub fn close(&mut self) -> io::Result<()> {
        self.is_closed = true;
        self.write_all()
    }

    /// Writes the agent's book under new rules, for whichever ticket comes next.
    pub fn stage(&mut self, rules: &Rules) -> io::Result<()> {
        self.last_book += 1;
        self.staged = Some(Book::new(self.last_book, &rules.solver, &rules.checker, &self.proxied_ports)?);
        self.write_all()?;
        direct(&self.kernel, Key::ticket(self.ticket), self.current[0].number)?;
        direct(&self.kernel, Key::OTHER_TICKETS, self.last_book)
    }

    /// Ends a reload. With a ticket it took effect, and no hook still reads the old book.
    pub fn unstage(&mut self, new_ticket: Option<Ticket>) -> io::Result<()> {
        let Some(mut unwanted) = self.staged.take() else { return Ok(()) };
        if new_ticket.is_some() {
            std::mem::swap(&mut unwanted, &mut self.current[0]);
        }
        // A full map takes no write. If the reload failed, the old ticket either has an entry or still reads the old book.
        self.held.keys().try_for_each(|&address| unwanted.erase(&self.kernel.addresses, address))?;
        direct(&self.kernel, Key::OTHER_TICKETS, self.current[0].number)?;
        self.kernel.addresses.remove(&Key::ticket(self.ticket))?;
        self.ticket = new_ticket.unwrap_or(self.ticket);
        Ok(())
    }

    fn write_all(&mut self) -> io::Result<()> {
        Vec::from_iter(self.held.keys().copied()).into_iter().try_for_each(|address| self.write(address))
    }

    fn write(&mut self, address: IpAddr) -> io::Result<()> {
        let is_full = self.current.iter().map(|book| book.entries).sum::<usize>() >= ROOMY;
        let staged = self.staged.as_mut().map(|book| (book.entries >= ROOMY, book));
        for (is_full, book) in self.current.iter_mut().map(|book| (is_full, book)).chain(staged) {
            match self.held.get(&address) {
                Some(naming) if !is_full || book.has(address) || book.is_needed(address, naming) => {
                    book.write(&self.kernel.addresses, address, naming, self.is_closed)?;
                }
                naming => {
                    self.has_overflowed |= naming.is_some();
                    book.erase(&self.kernel.addresses, address)?;
                }
            }
        }
        Ok(())
    }
}

fn first_book(subject: u32) -> u32 {
    subject + 1
}

fn direct(kernel: &Kernel, tickets: Key, book: u32) -> io::Result<()> {
    kernel.addresses.write(&tickets, &book.to_ne_bytes())
}

/// What the scribe knows of the named addresses.
#[derive(Default)]
pub struct Namings {
    names: HashMap<u32, Arc<[String]>>,
    /// If the run has any.
    kernel: Option<Arc<Kernel>>,
}

impl Namings {
    /// The names that held an address when a hook decided it.
    pub fn names(&self, naming: u32) -> Option<Arc<[String]>> {
        (naming != 0).then(|| self.names.get(&naming).cloned())?
    }

    /// Has the hooks read a confined sub-agent's own book. `ticket` is the agent's.
    pub fn admit(&self, ticket: Ticket, actor: &varek_mediator::Actor) -> io::Result<()> {
        let own = Key::ticket(ticket.for_subagent(actor.number, 0));
        let kernel = self.kernel.as_ref().filter(|_| actor.subject != 0);
        kernel.map_or(Ok(()), |kernel| direct(kernel, own, first_book(actor.subject)))
    }
}
