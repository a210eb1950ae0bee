//! One subject's named addresses in the kernel. No port is opened there without a certificate.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytemuck::bytes_of;
use varek_checker::{Call, Certified, Checker};
use varek_common::named::{Entry, Key};
use varek_policy::{Question, Verdict};
use varek_solver::Solver;
use varek_sys::bpf::Map;

/// The names that hold an address, and the number by which the hooks' records refer to them.
pub struct Naming {
    pub number: u32,
    pub names: Arc<[String]>,
}

pub struct Book {
    pub number: u32,
    /// How many it has in the map.
    pub entries: usize,
    solver: Arc<Solver>,
    checker: Arc<Checker>,
    /// The ports, in ranges that the checker finds every rule to treat alike.
    ranges: Vec<RangeInclusive<u16>>,
    proxied_ports: Vec<u16>,
    /// Each address's keys, in the order in which they were written.
    written: HashMap<IpAddr, Vec<Key>>,
}

/// Connecting to any port in one of a book's ranges.
struct Opening<'a> {
    address: IpAddr,
    ports: RangeInclusive<u16>,
    names: &'a [String],
    /// A numeric rule must allow it too.
    needs_number: bool,
}

impl Call for Opening<'_> {
    fn questions(&self) -> impl Iterator<Item = Question<'_>> {
        let address = SocketAddr::new(self.address, *self.ports.start());
        let by_number = self.needs_number.then_some(Question::Connect(address));
        [Question::Dial { address, names: self.names }].into_iter().chain(by_number)
    }
}

impl Book {
    pub fn new(
        number: u32,
        solver: &Arc<Solver>,
        checker: &Arc<Checker>,
        proxied_ports: &[u16],
    ) -> io::Result<Self> {
        Ok(Self {
            number,
            entries: 0,
            solver: solver.clone(),
            checker: checker.clone(),
            ranges: checker.port_ranges(proxied_ports).map_err(io::Error::other)?,
            proxied_ports: proxied_ports.into(),
            written: HashMap::new(),
        })
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.written.contains_key(&address)
    }

    /// Whether the table alone would allow a port that the names refuse.
    pub fn is_needed(&self, address: IpAddr, Naming { names, .. }: &Naming) -> bool {
        let allows = |question| self.checker.verdict(&question) == Verdict::Satisfied;
        let mut samples = self.ranges.iter().map(|ports| SocketAddr::new(address, *ports.start()));
        samples
            .any(|address| allows(Question::Connect(address)) && !allows(Question::Dial { address, names }))
    }

    /// While this works, each port has its old verdict or its new one.
    pub fn write(&mut self, map: &Map, address: IpAddr, naming: &Naming, is_closed: bool) -> io::Result<()> {
        let key = |(port, bits)| Key::ports(self.number, SocketAddr::new(address, port).into(), bits);
        let mut keys = Vec::from_iter(
            self.open_ports(address, &naming.names, is_closed).into_iter().flat_map(blocks).map(key),
        );
        keys.iter().try_for_each(|key| map.write(key, bytes_of(&Entry::new(naming.number, true))))?;
        let every_port = key((0, 0));
        if !keys.contains(&every_port) {
            map.write(&every_port, bytes_of(&Entry::new(naming.number, false)))?;
            keys.push(every_port);
        }
        self.replace(map, address, keys)
    }

    /// Leaves the address to the table.
    pub fn erase(&mut self, map: &Map, address: IpAddr) -> io::Result<()> {
        self.replace(map, address, Vec::new())
    }

    fn replace(&mut self, map: &Map, address: IpAddr, keys: Vec<Key>) -> io::Result<()> {
        let old = self.written.remove(&address).unwrap_or_default();
        old.iter().rev().filter(|key| !keys.contains(key)).try_for_each(|key| map.remove(key).map(drop))?;
        self.entries = self.entries + keys.len() - old.len();
        self.written.extend((!keys.is_empty()).then_some((address, keys)));
        Ok(())
    }

    fn open_ports(&self, address: IpAddr, names: &[String], is_closed: bool) -> Vec<RangeInclusive<u16>> {
        merged(self.ranges.iter().filter_map(|ports| {
            // A second thread can change a connect's port after the mediator has looked, and so pass the proxy by.
            let needs_number = is_closed || self.proxied_ports.contains(ports.start());
            self.certify(Opening { address, ports: ports.clone(), names, needs_number })
        }))
    }

    fn certify<'a>(&self, opening: Opening<'a>) -> Option<Certified<Opening<'a>>> {
        let rulings = opening.questions().map(|question| self.solver.decide(&question));
        let certificates =
            rulings.map(|ruling| (ruling.verdict == Verdict::Satisfied).then_some(ruling.certificate));
        let certificates = certificates.collect::<Option<Vec<_>>>()?;
        self.checker.certify(opening, &certificates).ok()
    }
}

/// Joins neighbours.
fn merged<'a>(openings: impl Iterator<Item = Certified<Opening<'a>>>) -> Vec<RangeInclusive<u16>> {
    let mut all: Vec<RangeInclusive<u16>> = Vec::new();
    for ports in openings.map(|opening| opening.into_call().ports) {
        let before = all.pop_if(|before| before.end().checked_add(1) == Some(*ports.start()));
        all.push(*before.as_ref().unwrap_or(&ports).start()..=*ports.end());
    }
    all
}

/// The fewest blocks that make up a range: each one's first port, and how many leading bits its ports share.
fn blocks(ports: RangeInclusive<u16>) -> impl Iterator<Item = (u16, u32)> {
    let (mut next, end) = (u32::from(*ports.start()), u32::from(*ports.end()) + 1);
    std::iter::from_fn(move || {
        let (first, free_bits) = (next, next.trailing_zeros().min((end - next).checked_ilog2()?));
        next += 1 << free_bits;
        Some((first as u16, u16::BITS - free_bits))
    })
}

#[test]
fn a_name_opens_no_proxied_port_and_nothing_that_the_checker_rejects() {
    use varek_policy::{Layers, Role, parse_layer};
    let layers =
        |text: &str| Arc::new(Layers(vec![parse_layer(Role::Policy, "test", text.as_bytes()).unwrap()]));
    let rules = "allow host a.test:70-500\nallow host 192.0.2.1:443";
    let open = |checked, is_closed| {
        let (solver, checker) = (Solver::new(layers(rules)).into(), Checker::new(layers(checked)).into());
        let book = Book::new(1, &solver, &checker, &[80, 443]).unwrap();
        book.open_ports([192, 0, 2, 1].into(), &["a.test".into()], is_closed)
    };
    assert_eq!(open(rules, false), [70..=79, 81..=500]);
    assert_eq!(open(rules, true), [443..=443]);
    assert_eq!(open("allow host a.test:70-75", false), [70..=75]);
}

#[test]
fn blocks_cover_their_range_and_no_more() {
    let ends = [0, 1, 52, 54, 255, 256, 443, 8099, 32768, 65534, 65535];
    for ports in ends.iter().flat_map(|&low| ends.map(|high| low..=high)).filter(|ports| !ports.is_empty()) {
        let covered = blocks(ports.clone()).flat_map(|(first, bits)| {
            let free = (0xffff_u32 >> bits) as u16;
            first & !free..=first | free
        });
        assert!(covered.eq(ports.clone()) && blocks(ports.clone()).count() <= 30, "{ports:?}");
    }
}
