//! Asking the host's name servers, or the one that the user named.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

/// Of a policy's own names.
pub const AT_ONCE: usize = 64;
const ATTEMPTS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_ALIASES: usize = 16;
/// Of each family, in one answer.
const MAX_KEPT: usize = 64;
/// Of each family. So many fit a 512-byte answer for the longest name.
const MAX_ADDRESSES: usize = 8;

pub struct Lookup {
    servers: Vec<SocketAddr>,
    hosts: HashMap<String, Vec<IpAddr>>,
}

/// With no addresses, the name does not exist.
#[derive(Default)]
pub struct Found {
    pub addresses: Vec<IpAddr>,
    pub ttl: Option<u32>,
    /// Why the addresses of one family are missing.
    pub gap: Option<String>,
}

/// The server that a program with this `resolv.conf` would ask first.
pub fn first_name_server(resolv_conf: &[u8]) -> Option<SocketAddr> {
    let first = resolv_conf::Config::parse_with_errors(resolv_conf).0.nameservers.into_iter().next()?;
    Some(SocketAddr::new(first.into(), 53))
}

/// The first of these names that no server answers in full, and why. It blocks, and starts no thread.
pub fn first_unanswered(
    server: Option<SocketAddr>,
    names: Vec<String>,
) -> io::Result<Option<(String, String)>> {
    let (lookup, mut names, mut asked) = (Arc::new(Lookup::new(server)), names.into_iter(), JoinSet::new());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        loop {
            for name in names.by_ref().take(AT_ONCE - asked.len()) {
                let lookup = lookup.clone();
                asked.spawn(async move {
                    let found = lookup.find(&name).await;
                    Some((name, found.map_or_else(|why| Some(why.to_string()), |found| found.gap)?))
                });
            }
            match asked.join_next().await.transpose()? {
                Some(None) => {}
                ended => return Ok(ended.flatten()),
            }
        }
    })
}

impl Lookup {
    pub fn new(server: Option<SocketAddr>) -> Self {
        if let Some(server) = server {
            return Self { servers: vec![server], hosts: HashMap::new() };
        }
        // A host without these files has no names; that is no reason to refuse a run.
        let read = |path| std::fs::read(path).unwrap_or_default();
        let (settings, _) = resolv_conf::Config::parse_with_errors(&read("/etc/resolv.conf"));
        let servers =
            settings.get_nameservers_or_local().into_iter().map(|ip| SocketAddr::new(ip.into(), 53));
        Self { servers: servers.collect(), hosts: hosts(&String::from_utf8_lossy(&read("/etc/hosts"))) }
    }

    pub async fn find(&self, name: &str) -> io::Result<Found> {
        if let Ok(address) = name.parse() {
            return Ok(Found { addresses: vec![address], ..Found::default() });
        }
        if let Some(addresses) = self.hosts.get(name) {
            return Ok(Found { addresses: addresses.clone(), ..Found::default() });
        }
        let name = Name::from_ascii(format!("{name}."))?;
        match tokio::join!(self.ask(&name, RecordType::A), self.ask(&name, RecordType::AAAA)) {
            (Ok(v4), Ok(v6)) => Ok(Found {
                addresses: [v4.addresses, v6.addresses].concat(),
                ttl: v4.ttl.into_iter().chain(v6.ttl).min(),
                gap: None,
            }),
            (Ok(found), Err(why)) | (Err(why), Ok(found)) if !found.addresses.is_empty() => {
                Ok(Found { gap: Some(why.to_string()), ..found })
            }
            (Err(error), _) | (_, Err(error)) => Err(error),
        }
    }

    async fn ask(&self, name: &Name, kind: RecordType) -> io::Result<Found> {
        let mut failure = io::Error::other("there is no name server");
        for &server in self.servers.iter().cycle().take(ATTEMPTS) {
            let mut question = Message::new();
            question.set_id(u16::from_ne_bytes(crate::random()?)).set_recursion_desired(true);
            question.add_query(Query::query(name.clone(), kind));
            failure = match timeout(PATIENCE, exchange(server, &question)).await {
                Ok(Ok(answer)) => match answer.response_code() {
                    ResponseCode::NoError | ResponseCode::NXDomain => return Ok(addresses(name, &answer)),
                    code => io::Error::other(format!("the name server {server} answered {code}")),
                },
                Ok(Err(error)) => io::Error::other(format!("the name server {server} failed: {error}")),
                Err(_) => io::Error::other(format!("the name server {server} did not answer")),
            };
        }
        Err(failure)
    }
}

async fn exchange(server: SocketAddr, question: &Message) -> io::Result<Message> {
    let answers = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|answer| {
            answer.message_type() == MessageType::Response
                && answer.id() == question.id()
                && answer.queries() == question.queries()
        })
    };
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, asked, mut buffer) = (UdpSocket::bind((any, 0)).await?, question.to_vec()?, vec![0; 4096]);
    socket.connect(server).await?;
    socket.send(&asked).await?;
    loop {
        let length = socket.recv(&mut buffer).await?;
        match answers(&buffer[..length]) {
            Some(answer) if answer.truncated() => break,
            Some(answer) => return Ok(answer),
            None => {}
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&(asked.len() as u16).to_be_bytes()[..], &asked].concat()).await?;
    buffer.resize(stream.read_u16().await?.into(), 0);
    stream.read_exact(&mut buffer).await?;
    answers(&buffer).ok_or_else(|| io::Error::other("its answer is to another question"))
}

/// The addresses at the end of the name's chain of aliases. Records for any other name are ignored.
fn addresses(name: &Name, answer: &Message) -> Found {
    let (mut owner, mut found) = (name, Found::default());
    for _ in 0..MAX_ALIASES {
        let mut alias = None;
        for record in answer.answers().iter().filter(|record| record.name() == owner) {
            match record.data() {
                RData::A(address) => found.addresses.push(address.0.into()),
                RData::AAAA(address) => found.addresses.push(IpAddr::V6(address.0).to_canonical()),
                RData::CNAME(next) => alias = Some(&next.0),
                _ => continue,
            }
            found.ttl = Some(found.ttl.map_or(record.ttl(), |ttl| ttl.min(record.ttl())));
        }
        match alias {
            Some(next) if found.addresses.is_empty() => owner = next,
            _ => break,
        }
    }
    found.addresses.truncate(MAX_KEPT);
    found
}

/// The first few of one family.
pub fn of_family(addresses: &[IpAddr], v4: bool) -> impl Iterator<Item = IpAddr> {
    addresses.iter().copied().filter(move |address| address.is_ipv4() == v4).take(MAX_ADDRESSES)
}

fn hosts(text: &str) -> HashMap<String, Vec<IpAddr>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for line in text.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) {
            words.for_each(|name| hosts.entry(name.to_lowercase()).or_default().push(address.to_canonical()));
        }
    }
    hosts
}

#[test]
fn a_hosts_file_gives_every_alias_its_addresses() {
    let found = hosts("# none\n10.0.0.1\tApi.test api # other.test\r\n\nfd00::1 api.test\nbad line\n");
    assert_eq!(found["api.test"], ["10.0.0.1", "fd00::1"].map(|text| text.parse::<IpAddr>().unwrap()));
    assert_eq!(found.len(), 2);
}
