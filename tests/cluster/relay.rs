//! Stands between two of the test's own services, to see and alter what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub enum Meddling {
    None,
    /// Plans seem to come from another version.
    RaisesTheVersion,
    /// The connection ends as the first plan passes.
    CutsTheFirstPlan,
}

#[derive(Default)]
struct Record {
    seen: Vec<u8>,
    has_cut: bool,
}

pub struct Relay {
    pub name: String,
    record: Arc<Mutex<Record>>,
}

impl Relay {
    /// Passes connections on to `target`.
    pub fn to(target: &str, meddling: Meddling) -> Self {
        let listener = TcpListener::bind((crate::services::own_host(), 0)).unwrap();
        let (name, target) = (
            listener.local_addr().unwrap().to_string(),
            target.to_owned(),
        );
        let record = Arc::<Mutex<Record>>::default();
        let all = record.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else {
                    return;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, all) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        all.clone(),
                    );
                    std::thread::spawn(move || pass(from, to, meddling, &all));
                }
            }
        });
        Self { name, record }
    }

    pub fn seen(&self) -> String {
        String::from_utf8_lossy(&self.record.lock().seen).into_owned()
    }

    pub fn has_cut(&self) -> bool {
        self.record.lock().has_cut
    }
}

fn pass(mut from: TcpStream, mut to: TcpStream, meddling: Meddling, record: &Mutex<Record>) {
    let version = concat!("accrete ", env!("CARGO_PKG_VERSION"), " with").as_bytes();
    let find = |bytes: &[u8]| bytes.windows(version.len()).position(|it| it == version);
    let mut buffer = vec![0; 1 << 20];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let bytes = &mut buffer[..count];
        while meddling == Meddling::RaisesTheVersion
            && let Some(at) = find(bytes)
        {
            bytes[at + "accrete ".len()] = b'9';
        }
        let cuts = meddling == Meddling::CutsTheFirstPlan && find(bytes).is_some();
        if cuts && !std::mem::replace(&mut record.lock().has_cut, true) {
            break;
        }
        record.lock().seen.extend_from_slice(bytes);
        if to.write_all(bytes).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}
