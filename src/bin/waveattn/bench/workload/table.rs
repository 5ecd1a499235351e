//! Reads a table of workloads.

use std::collections::HashMap;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

use super::{Shape, Variation, Workload, cells};

const REQUIRED: [&str; 8] = [
    "name", "batch", "heads_q", "heads_kv", "len_q", "len_k", "head_dim", "causal",
];
const OPTIONAL: [&str; 13] = [
    "group",
    "window_left",
    "head_dim_v",
    "page_size",
    "packed",
    "v_in_k",
    "softcap",
    "alibi",
    "mask",
    "lengths",
    "batch_invariant",
    "k_type",
    "v_type",
];

/// A line with this many known headings is the header.
const HEADINGS_THAT_MAKE_A_HEADER: usize = 3;

struct Line {
    number: usize,
    cells: Vec<String>,
}

struct Header {
    columns: HashMap<&'static str, usize>,
    cells: Vec<String>,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Workload>, String> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // The domain is a hint: where legacy encodings tie, Latin-1 wins.
    let (text, _, is_damaged) = detector
        .guess(Some(b"fr"), Utf8Detection::Allow)
        .decode(bytes);
    if is_damaged || text.contains(['\0', '\u{3}']) {
        return Err("it is damaged, or is not text: save the sheet as CSV in UTF-8".into());
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_header = |line: &Line| {
        line.cells.iter().filter_map(|cell| column(cell)).count() >= HEADINGS_THAT_MAKE_A_HEADER
    };
    let mut lines = (b",;\t|".iter().map(|&separator| split(&text, separator)))
        .find_map(|mut lines| Some(lines.split_off(lines.iter().position(is_header)?)))
        .ok_or_else(|| {
            format!(
                "it has no header line with the columns {}",
                REQUIRED.join(", ")
            )
        })?;
    let header = Header::new(lines.remove(0))?;
    lines.retain(|line| line.cells != header.cells);

    let unfinished_line = (!text.ends_with('\n')).then(|| text.lines().count());
    let (mut workloads, mut names) = (Vec::new(), HashMap::new());
    for line in &lines {
        let workload = (header.expect_fit(line, unfinished_line == Some(line.number)))
            .and_then(|()| header.workload(line))
            .map_err(|why| format!("line {}: {why}", line.number))?;
        if let Some(earlier) = names.insert(workload.name.clone(), line.number) {
            return Err(format!(
                "lines {earlier} and {} are both named {:?}",
                line.number, workload.name
            ));
        }
        workloads.push(workload);
    }
    if workloads.is_empty() {
        return Err("it has a header but no workloads".into());
    }
    Ok(workloads)
}

/// The lines that are neither blank nor comments.
fn split(text: &str, separator: u8) -> Vec<Line> {
    let mut reader = csv::ReaderBuilder::new();
    reader
        .delimiter(separator)
        .has_headers(false)
        .flexible(true);
    let tidy = |cell: &str| cell.trim().trim_matches('"').replace(char::is_control, " ");
    let line = |record: csv::StringRecord| {
        // A record's position is before the empty lines that precede it.
        let position = record.position().expect("a reader sets it");
        let empty_lines = text
            .bytes()
            .skip(position.byte() as usize)
            .take_while(|&byte| byte == b'\n');
        Line {
            number: position.line() as usize + empty_lines.count(),
            cells: record.iter().map(tidy).collect(),
        }
    };
    let records = reader.from_reader(text.as_bytes()).into_records();
    (records.map(|record| line(record.expect("the text is UTF-8, and any length is allowed"))))
        .filter(|line| line.cells.iter().any(|cell| !cell.is_empty()))
        .filter(|line| line.cells[0] != "#" && !line.cells[0].starts_with("# "))
        .collect()
}

fn column(heading: &str) -> Option<&'static str> {
    let heading = cells::heading(heading);
    (REQUIRED.into_iter().chain(OPTIONAL)).find(|name| cells::heading(name) == heading)
}

impl Header {
    fn new(line: Line) -> Result<Self, String> {
        let (mut columns, mut unknown) = (HashMap::new(), Vec::new());
        for (at, cell) in line
            .cells
            .iter()
            .enumerate()
            .filter(|(_, cell)| !cell.is_empty())
        {
            match column(cell) {
                Some(name) if columns.insert(name, at).is_some() => {
                    return Err(format!(
                        "line {}: the column {name} appears twice",
                        line.number
                    ));
                }
                Some(_) => {}
                None => unknown.push(cell),
            }
        }
        if let Some(name) = REQUIRED.iter().find(|name| !columns.contains_key(*name)) {
            return Err(format!(
                "line {}: the header {:?} has no column {name}",
                line.number, line.cells
            ));
        }
        if !unknown.is_empty() {
            note!(
                "warning: ignoring the columns {unknown:?}; the optional ones are {}",
                OPTIONAL.join(", ")
            );
        }
        Ok(Header {
            columns,
            cells: line.cells,
        })
    }

    /// A line may leave off optional cells at its end, unless the file stops in the middle of it.
    fn expect_fit(&self, line: &Line, is_unfinished: bool) -> Result<(), String> {
        let (found, room) = (line.cells.len(), self.cells.len());
        let lacks = |name: &&str| self.columns.get(name).is_some_and(|&at| at >= found);
        let lacking = REQUIRED.into_iter().find(lacks);
        if let Some(name) = lacking.or(OPTIONAL.into_iter().find(lacks).filter(|_| is_unfinished)) {
            return Err(format!(
                "it is cut short: it has {found} of {room} cells, and no {name}"
            ));
        }
        let last_heading = self
            .cells
            .iter()
            .rposition(|cell| !cell.is_empty())
            .unwrap_or(0);
        match line
            .cells
            .iter()
            .skip(last_heading + 1)
            .find(|cell| !cell.is_empty())
        {
            Some(cell) => Err(format!(
                "it has more cells than the header, starting at {cell:?}: quote any cell that holds the separator"
            )),
            None => Ok(()),
        }
    }

    fn cell<T>(
        &self,
        line: &Line,
        name: &str,
        read: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        let text = self
            .columns
            .get(name)
            .and_then(|&at| line.cells.get(at))
            .map_or("", String::as_str);
        read(text).map_err(|why| format!("{name} is {text:?}, but {why}"))
    }

    fn workload(&self, line: &Line) -> Result<Workload, String> {
        let at_least_one = |number: usize| {
            if number > 0 {
                Ok(number)
            } else {
                Err("must be at least 1".into())
            }
        };
        let size = |name| self.cell(line, name, |text| at_least_one(cells::number(text)?));
        let optional = |name| self.cell(line, name, cells::optional_number);
        let flag = |name| {
            self.cell(
                line,
                name,
                |text| Ok(!text.is_empty() && cells::flag(text)?),
            )
        };
        let name = self.cell(line, "name", |text| match text {
            "" => Err("every workload needs a name".into()),
            _ => Ok(text.to_owned()),
        })?;
        let head_dim = size("head_dim")?;
        let shape = Shape {
            batch: size("batch")?,
            heads_q: size("heads_q")?,
            heads_kv: size("heads_kv")?,
            len_q: size("len_q")?,
            len_k: size("len_k")?,
            head_dim,
            head_dim_v: optional("head_dim_v")?.map_or(Ok(head_dim), |_| size("head_dim_v"))?,
            causal: self.cell(line, "causal", cells::flag)?,
            window_left: optional("window_left")?,
            page_size: optional("page_size")?.filter(|&size| size > 0),
            packed: flag("packed")?,
            v_in_k: flag("v_in_k")?,
            k_type: self.cell(line, "k_type", cells::choice)?,
            v_type: self.cell(line, "v_type", cells::choice)?,
            variation: Variation {
                softcap: optional("softcap")?.filter(|&cap| cap > 0),
                alibi: flag("alibi")?,
                mask: self.cell(line, "mask", cells::choice)?,
                lengths: self.cell(line, "lengths", cells::choice)?,
                batch_invariant: flag("batch_invariant")?,
            },
        };
        if shape.v_in_k && shape.head_dim_v > head_dim {
            return Err(format!(
                "head_dim_v is {}, but with v_in_k must be at most head_dim, {head_dim}",
                shape.head_dim_v
            ));
        }
        if !shape.heads_q.is_multiple_of(shape.heads_kv) {
            return Err(format!(
                "heads_kv is {}, but must divide heads_q, {}",
                shape.heads_kv, shape.heads_q
            ));
        }
        let group = self.cell(line, "group", |text| Ok(text.to_owned()))?;
        Ok(Workload { name, group, shape })
    }
}
