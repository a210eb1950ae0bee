//! Addresses, blocks, ports and host names.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use varek_common::address::{Endpoint, hex_digit};

use super::pattern::any_byte;
use crate::{HostName, Kind, Pattern, Token, is_special};

const ADDRESS_DIGITS: u32 = 32;
const PORT_DIGITS: u32 = 4;
/// A wildcard's budgets.
const DEFAULT_NAMES: u32 = 256;
const DEFAULT_RATE: u32 = 30;

type Ports = Option<RangeInclusive<u32>>;

pub(crate) struct Host {
    pub kind: Kind,
    pub patterns: Vec<Pattern>,
    pub name: Option<HostName>,
}

/// `numeric` is the kind that an address gets. The error is a whole reason, with its fix.
pub(crate) fn parse(text: &str, numeric: Kind) -> Result<Host, String> {
    if text.contains("://") {
        return Err("a host rule takes a host and a port, not a URL; write `example.com:443`".into());
    }
    let (host, ports) = split(text)?;
    let (address, length) =
        host.split_once('/').map_or((&*host, None), |(address, length)| (address, Some(length)));
    if let Ok(address) = address.parse() {
        let patterns = block(address, length, ports, numeric)?;
        return Ok(Host { kind: numeric, patterns, name: None });
    }
    let last_label = address.rsplit('.').next().unwrap_or_default();
    let looks_numeric = !last_label.is_empty() && last_label.bytes().all(|byte| byte.is_ascii_digit());
    if numeric == Kind::Listen || looks_numeric || text.starts_with('[') || host.contains([':', '/']) {
        return Err(format!(
            "`{host}` is not an address; write one like 10.0.0.1:80, 10.0.0.0/8:80 or [::1]:80"
        ));
    }
    name(&host.to_ascii_lowercase(), ports)
}

fn split(text: &str) -> Result<(String, Ports), String> {
    let (host, ports) = if let Some(bracketed) = text.strip_prefix('[') {
        let (inside, after) = bracketed.split_once(']').ok_or("a `[` is never closed")?;
        let (length, ports) =
            after.split_once(':').map_or((after, None), |(length, ports)| (length, Some(ports)));
        if !length.is_empty() && !length.starts_with('/') {
            return Err("write a `:` between the `]` and the port".into());
        }
        (format!("{inside}{length}"), ports)
    } else {
        match text.split_once(':') {
            Some((host, ports)) if !ports.contains(':') => (host.to_owned(), Some(ports)),
            _ => (text.to_owned(), None),
        }
    };
    let Some(ports) = ports.filter(|&ports| ports != "*") else { return Ok((host, None)) };
    let (low, high) = ports.split_once('-').unwrap_or((ports, ports));
    match (decimal(low, u16::MAX.into()), decimal(high, u16::MAX.into())) {
        (Some(low), Some(high)) if low <= high => Ok((host, Some(low..=high))),
        _ => Err(format!(
            "`{ports}` is not a port; write 0 to 65535 with no leading zero, or a range like 8000-8099"
        )),
    }
}

/// Digits alone, with no leading zero, up to `most`.
pub(crate) fn decimal(text: &str, most: u32) -> Option<u32> {
    text.parse().ok().filter(|number: &u32| *number <= most && number.to_string() == text)
}

fn block(address: IpAddr, length: Option<&str>, ports: Ports, kind: Kind) -> Result<Vec<Pattern>, String> {
    let width = if address.is_ipv4() { 32 } else { 128 };
    let length = length.map_or(Some(width), |length| decimal(length, width));
    let length = length.ok_or_else(|| format!("the length after `/` must be 0 to {width}"))?;
    let mut endpoint = Endpoint::from(SocketAddr::new(address, 0));
    if kind == Kind::Address && length == width {
        endpoint = endpoint.as_destination();
    }
    let low = u128::from_be_bytes(endpoint.address);
    let free = u128::MAX.checked_shr(128 - (width - length)).unwrap_or(0);
    if low & free != 0 {
        let start = Ipv6Addr::from(low & !free).to_canonical();
        return Err(format!(
            "{address}/{length} has bits set past its length; the block is {start}/{length}"
        ));
    }
    let mut start = Pattern::default();
    for shift in (0..ADDRESS_DIGITS).rev().map(|digit| 4 * digit) {
        push_digit(&mut start, (low >> shift) as u8 & 0xf..=((low | free) >> shift) as u8 & 0xf);
    }
    Ok(numbers(&start, ports.unwrap_or(0..=u16::MAX.into()), 16, PORT_DIGITS))
}

/// Whether a numeric rule's pattern covers an address that a name could hold.
pub(crate) fn covers_ordinary_address(pattern: &Pattern) -> bool {
    let values =
        |holds: &dyn Fn(u8) -> bool| Vec::from_iter((0..16).filter(|&value| holds(hex_digit(value))));
    let mut digits = Vec::new();
    for token in &pattern.0 {
        match token {
            Token::Literal(bytes) => digits.extend(bytes.iter().map(|&byte| values(&|digit| digit == byte))),
            Token::Set(set) => digits.push(values(&|digit| set.contains(digit))),
            _ => return true,
        }
    }
    let end = |pick: fn(&[u8]) -> Option<&u8>| {
        let digits = digits.iter().take(ADDRESS_DIGITS as usize).filter_map(|values| pick(values));
        digits.fold(0, |address, &digit| address << 4 | u128::from(digit))
    };
    let (low, high) = (end(<[u8]>::first), end(<[u8]>::last));
    // The widest blocks start and end among special addresses.
    [low, low + (high - low).div_ceil(2), high].iter().any(|&it| !is_special(Ipv6Addr::from(it).into()))
}

fn push_digit(pattern: &mut Pattern, values: RangeInclusive<u8>) {
    if values.start() == values.end() {
        pattern.push_literal(&[hex_digit(*values.start())]);
    } else {
        pattern.0.push(Token::Set(values.map(hex_digit).collect()));
    }
}

/// Patterns that together match `start` followed by any number of the range, written in so many digits.
fn numbers(start: &Pattern, range: RangeInclusive<u32>, radix: u32, digits: u32) -> Vec<Pattern> {
    let (mut low, high) = range.into_inner();
    let mut patterns = Vec::new();
    while low <= high {
        // The widest run that varies one digit, with every digit after it free.
        let steps = (0..digits).rev().map(|power| radix.pow(power));
        let step = steps.clone().find(|step| low % step == 0 && low + step - 1 <= high).unwrap_or(1);
        let count = ((high + 1 - low) / step).min(radix - low / step % radix);
        let last = low + count * step - 1;
        let mut pattern = start.clone();
        for place in steps {
            push_digit(&mut pattern, (low / place % radix) as u8..=(last / place % radix) as u8);
        }
        patterns.push(pattern);
        low = last + 1;
    }
    patterns
}

pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    if name.len() > 253 || !name.split('.').all(is_label) {
        Err(format!(
            "`{name}` is not a host name; use ASCII letters, digits and inner hyphens, with no final dot"
        ))
    } else if name.rsplit('.').take(1).all(|last| last.bytes().all(|byte| byte.is_ascii_digit())) {
        Err(format!("`{name}` looks like an address, and a host name is needed here"))
    } else {
        Ok(())
    }
}

/// The pattern of a name or a wildcard, up to its port.
pub(super) fn name_start(host: &str) -> Result<Pattern, String> {
    if host == "*" {
        return Err("`*` is not a host; for every IPv4 address write 0.0.0.0/0".into());
    }
    let suffix = host.strip_prefix("*.");
    let mut start = Pattern::default();
    if let Some(suffix) = suffix {
        if !suffix.contains('.') {
            return Err("a wildcard needs two labels after it, as in `*.example.com`".into());
        }
        start.0.extend([any_byte(), Token::Name, Token::Literal(b".".to_vec())]);
    }
    let labels = suffix.unwrap_or(host);
    start.push_literal(format!("{labels}:").as_bytes());
    check_name(labels).map(|()| start)
}

fn name(host: &str, ports: Ports) -> Result<Host, String> {
    let start = name_start(host)?;
    let name = match host.strip_prefix("*.") {
        Some(suffix) => {
            HostName::Wildcard { suffix: suffix.into(), names: DEFAULT_NAMES, rate: DEFAULT_RATE }
        }
        None => HostName::Exact(host.into()),
    };
    let patterns = match ports.map(RangeInclusive::into_inner) {
        None => vec![Pattern([start.0, vec![Token::Name]].concat())],
        Some((low, high)) => (1..=5)
            .flat_map(|digits| {
                let least = if digits == 1 { 0 } else { 10u32.pow(digits - 1) };
                numbers(&start, low.max(least)..=high.min(10u32.pow(digits) - 1), 10, digits)
            })
            .collect(),
    };
    Ok(Host { kind: Kind::Name, patterns, name: Some(name) })
}
