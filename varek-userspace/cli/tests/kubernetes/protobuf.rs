//! Protocol buffers by field number, so that the tests share no definition with the plugin.

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn message() -> Message {
    Message::default()
}

impl Message {
    pub fn with(mut self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        self.0.extend(value.as_ref());
        self
    }

    pub fn with_number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    /// One entry of a map.
    pub fn with_pair(self, field: u64, key: &str, value: &str) -> Self {
        self.with(field, message().with(1, key).with(2, value))
    }

    pub fn all(&self, field: u64) -> Vec<Self> {
        let nested = |value| {
            if let Field::Bytes(bytes) = value { Self(bytes.into()) } else { panic!("{field} is a number") }
        };
        self.fields(field).into_iter().map(nested).collect()
    }

    pub fn get(&self, field: u64) -> Self {
        self.all(field).pop().unwrap_or_default()
    }

    pub fn texts(&self, field: u64) -> Vec<String> {
        self.all(field).into_iter().map(|bytes| String::from_utf8(bytes.0).unwrap()).collect()
    }

    pub fn text(&self, field: u64) -> String {
        self.texts(field).pop().unwrap_or_default()
    }

    pub fn number(&self, field: u64) -> u64 {
        match self.fields(field).pop() {
            Some(Field::Number(number)) => number,
            Some(Field::Bytes(_)) => panic!("{field} is no number"),
            None => 0,
        }
    }

    pub fn has(&self, field: u64) -> bool {
        !self.fields(field).is_empty()
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn fields(&self, wanted: u64) -> Vec<Field<'_>> {
        let (mut rest, mut found) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            let (key, number) = (take_varint(&mut rest), take_varint(&mut rest));
            let value = match key & 7 {
                0 => Field::Number(number),
                2 => Field::Bytes(rest.split_off(..number as usize).unwrap()),
                kind => panic!("wire type {kind}"),
            };
            found.extend((key >> 3 == wanted).then_some(value));
        }
        found
    }
}

fn take_varint(rest: &mut &[u8]) -> u64 {
    let length = rest.iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
    rest.split_off(..length).unwrap().iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
}
