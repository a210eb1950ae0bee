//! A name server that logs what it is asked.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record, RecordType};

use super::{PATIENCE, Run};

pub struct Dns {
    pub address: SocketAddr,
    zone: Arc<Mutex<HashMap<String, Vec<String>>>>,
    asked: Arc<Mutex<Vec<String>>>,
}

fn absolute(name: &str) -> Name {
    Name::from_ascii(format!("{name}.")).unwrap()
}

impl Dns {
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let dns = Self { address: socket.local_addr().unwrap(), zone: Arc::default(), asked: Arc::default() };
        let (zone, asked, mut buffer) = (dns.zone.clone(), dns.asked.clone(), [0; 512]);
        std::thread::spawn(move || {
            while let Ok((length, from)) = socket.recv_from(&mut buffer) {
                let question = Message::from_vec(&buffer[..length]).unwrap();
                let (query, zone) = (&question.queries()[0], zone.lock().unwrap());
                let name = query.name().to_ascii().trim_end_matches('.').to_owned();
                let code =
                    if zone.contains_key(&name) { ResponseCode::NoError } else { ResponseCode::NXDomain };
                let mut answer = Message::error_msg(question.id(), question.op_code(), code);
                answer.add_query(query.clone()).add_answers(records(&zone, &name, query.query_type()));
                // A record that was not asked for, which must never be believed.
                answer.add_answer(Record::from_rdata(
                    absolute("stray.test"),
                    60,
                    IpAddr::from([192, 0, 2, 99]).into(),
                ));
                asked.lock().unwrap().push(name);
                socket.send_to(&answer.to_vec().unwrap(), from).unwrap();
            }
        });
        dns
    }

    /// Each value is an address, or another name.
    pub fn set(&self, name: &str, values: &[&str]) {
        self.zone.lock().unwrap().insert(name.into(), values.iter().map(|value| value.to_string()).collect());
    }

    /// A lookup is two questions, one for each family.
    pub fn lookups(&self, name: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|asked| *asked == name).count().div_ceil(2)
    }
}

fn records(zone: &HashMap<String, Vec<String>>, name: &str, kind: RecordType) -> Vec<Record> {
    let (mut found, record) = (Vec::new(), |data| Record::from_rdata(absolute(name), 1, data));
    for value in zone.get(name).into_iter().flatten() {
        match value.parse::<IpAddr>() {
            Ok(address) if address.is_ipv4() == (kind == RecordType::A) => found.push(record(address.into())),
            Ok(_) => {}
            Err(_) => {
                found.push(record(RData::CNAME(CNAME(absolute(value)))));
                found.extend(records(zone, value, kind));
            }
        }
    }
    found
}

impl Run {
    /// The stub's addresses, or its response code, as text.
    pub fn ask_from(&self, socket: &UdpSocket, name: &str, kind: RecordType) -> String {
        let (mut question, mut buffer) = (Message::new(), [0; 4096]);
        question.add_query(Query::query(absolute(name), kind));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(&question.to_vec().unwrap(), self.stub).unwrap();
        let length = socket.recv(&mut buffer).unwrap();
        assert!(length <= 512);
        let answer = Message::from_vec(&buffer[..length]).unwrap();
        match answer.response_code() {
            ResponseCode::NoError => {
                answer.answers().iter().map(|record| record.data().to_string()).collect::<Vec<_>>().join(" ")
            }
            code => format!("{code:?}"),
        }
    }

    pub fn ask(&self, name: &str, kind: RecordType) -> String {
        self.ask_from(&UdpSocket::bind("127.0.0.1:0").unwrap(), name, kind)
    }
}
