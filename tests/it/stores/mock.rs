//! A server on loopback with enough of the XML protocol that S3 and GCS share, and faults on demand.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use accrete::{Engine, Stores};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::s3_options;

/// So few that listings take several pages.
const PAGE: usize = 4;

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    /// With the bucket, and no first slash.
    pub path: String,
    pub query: HashMap<String, String>,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

/// May change a request, or answer it with a status and a body.
type Fault = Box<dyn FnMut(&mut Request) -> Option<(u16, String)> + Send>;

#[derive(Default)]
pub struct State {
    /// By bucket and key.
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    fault: Option<Fault>,
}

pub struct Mock {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = mock.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        mock
    }

    /// A new engine, with its lake at `s3://b/lake`.
    pub fn engine(&self) -> Engine {
        let stores = Stores::default().with_s3("s3://", s3_options(&self.endpoint));
        Engine::open_with("s3://b/lake", stores).unwrap()
    }

    pub fn fault(&self, fault: impl FnMut(&mut Request) -> Option<(u16, String)> + Send + 'static) {
        self.state.lock().fault = Some(Box::new(fault));
    }

    pub fn put(&self, path: &str, text: &str) {
        self.state.lock().files.insert(path.into(), text.into());
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().requests)
    }
}

/// An answer in S3's form.
pub fn error(status: u16, code: &str) -> Option<(u16, String)> {
    let body = format!("<Error><Code>{code}</Code><Message>Not so.</Message></Error>");
    Some((status, body))
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut input = BufReader::new(stream);
    loop {
        let mut request = read(&mut input)?;
        let mut state = state.lock();
        // Every engine asks for the lake's SQL macros first, whatever the test is about.
        let fault = if (request.query.get("prefix")).is_some_and(|it| it.ends_with("/_macros/")) {
            None
        } else {
            state.requests.push(request.clone());
            state.fault.as_mut().and_then(|fault| fault(&mut request))
        };
        let (status, range, body) = match fault {
            Some((status, body)) => (status, String::new(), body.into()),
            None => state.answer(&request),
        };
        drop(state);
        let mut answer = format!(
            "HTTP/1.1 {status} X\r\n{range}Content-Length: {}\r\nETag: \"1\"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n\r\n",
            body.len()
        )
        .into_bytes();
        answer.extend(body.iter().filter(|_| request.method != "HEAD"));
        stream.write_all(&answer).ok()?;
    }
}

fn read(input: &mut impl BufRead) -> Option<Request> {
    let mut lines = input.by_ref().lines().map_while(Result::ok);
    let first = lines.next()?;
    let (method, target) = first.rsplit_once(' ')?.0.split_once(" /")?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let header = |line: String| {
        let (name, value) = line.split_once(": ")?;
        Some((name.to_lowercase(), value.to_owned()))
    };
    let headers: HashMap<_, _> = lines.map_while(header).collect();
    let length = headers.get("content-length");
    let mut body = vec![0; length.map_or(0, |it| it.parse().unwrap())];
    Read::read_exact(input, &mut body).ok()?;
    Some(Request {
        method: method.to_owned(),
        path: percent_decode_str(path).decode_utf8_lossy().into_owned(),
        query: url::form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect(),
        headers,
        body,
    })
}

impl State {
    /// The status, any `Content-Range` line, and the body.
    fn answer(&mut self, request: &Request) -> (u16, String, Vec<u8>) {
        let plain = |status, body: &str| (status, String::new(), body.as_bytes().to_vec());
        let has = |header| request.headers.contains_key(header);
        let is_conditional = has("if-none-match") || has("x-goog-if-generation-match");
        let path = &request.path;
        match (request.method.as_str(), self.files.get(path)) {
            ("GET", _) if request.query.contains_key("list-type") => {
                plain(200, &self.list(request))
            }
            ("GET" | "HEAD", None) => plain(404, ""),
            ("GET" | "HEAD", Some(file)) => {
                let Some(range) = request.headers.get("range") else {
                    return (200, String::new(), file.clone());
                };
                let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                let last = last.parse().unwrap_or(usize::MAX).min(file.len() - 1);
                let first = match first.parse::<usize>() {
                    Ok(first) if first > last => return plain(416, ""),
                    first => first.unwrap(),
                };
                let range = format!("Content-Range: bytes {first}-{last}/{}\r\n", file.len());
                (206, range, file[first..=last].to_vec())
            }
            ("PUT", Some(_)) if is_conditional => plain(412, ""),
            ("PUT", _) => {
                self.files.insert(path.clone(), request.body.clone());
                // A fault marks so a body that it has swapped for a rival's.
                plain(if has("lands-first") { 409 } else { 200 }, "")
            }
            ("DELETE", _) => {
                self.files.remove(path);
                plain(200, "")
            }
            ("POST", _) if request.query.contains_key("delete") => {
                let mut deleted = String::new();
                for entry in String::from_utf8_lossy(&request.body)
                    .split("<Key>")
                    .skip(1)
                {
                    let key = entry.split_once("</Key>").unwrap().0;
                    self.files.remove(&format!("{path}/{key}"));
                    deleted += &format!("<Deleted><Key>{key}</Key></Deleted>");
                }
                plain(200, &format!("<DeleteResult>{deleted}</DeleteResult>"))
            }
            _ => plain(400, ""),
        }
    }

    fn list(&self, request: &Request) -> String {
        let given = |name: &str| request.query.get(name).map_or("", String::as_str);
        let (bucket, prefix) = (format!("{}/", request.path), given("prefix"));
        let mut entries = BTreeSet::new();
        for (path, file) in &self.files {
            let key = path.strip_prefix(&bucket).unwrap_or_default();
            let Some(rest) = key
                .strip_prefix(prefix)
                .filter(|_| key > given("start-after"))
            else {
                continue;
            };
            entries.insert(match rest.split_once('/').filter(|_| given("delimiter") == "/") {
                Some((folder, _)) => format!("<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"),
                None => format!(
                    "<Contents><Key>{key}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>",
                    file.len()
                ),
            });
        }
        let start = given("continuation-token").parse().unwrap_or(0);
        let mut page: String = entries.iter().skip(start).take(PAGE).cloned().collect();
        if start + PAGE < entries.len() {
            page += &format!(
                "<NextContinuationToken>{}</NextContinuationToken>",
                start + PAGE
            );
        }
        format!("<ListBucketResult>{page}</ListBucketResult>")
    }
}
