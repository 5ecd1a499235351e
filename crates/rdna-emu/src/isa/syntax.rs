//! Splits one line of disassembly into mnemonic, operands and modifiers.

/// Why an instruction cannot be decoded.
pub(crate) type Parsed<T> = Result<T, String>;

/// Modifiers that are written without a value.
const FLAGS: [&str; 11] = [
    "row_mirror",
    "row_half_mirror",
    "clamp",
    "glc",
    "slc",
    "dlc",
    "offen",
    "idxen",
    "gds",
    "tfe",
    "nv",
];

pub(crate) struct Statement<'a> {
    pub mnemonic: &'a str,
    pub operands: Vec<&'a str>,
    /// Decoding takes the ones that it understands; any left over make the instruction unknown.
    pub modifiers: Vec<(&'a str, &'a str)>,
}

impl<'a> Statement<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut depth = 0;
        let mut words = text
            .split(|c| {
                depth += i32::from(matches!(c, '(' | '[')) - i32::from(matches!(c, ')' | ']'));
                depth == 0 && matches!(c, ' ' | ',')
            })
            .filter(|word| !word.is_empty());
        let mut mnemonic = words.next().unwrap_or_default();
        for encoding in ["_dpp", "_e32", "_e64"] {
            mnemonic = mnemonic.strip_suffix(encoding).unwrap_or(mnemonic);
        }
        let mut statement = Self {
            mnemonic,
            operands: Vec::new(),
            modifiers: Vec::new(),
        };
        for word in words {
            match word.split_once(':') {
                Some(modifier) if !modifier.0.contains('[') => statement.modifiers.push(modifier),
                _ if FLAGS.contains(&word) => statement.modifiers.push((word, "1")),
                _ => statement.operands.push(word),
            }
        }
        statement
    }

    pub fn take(&mut self, name: &str) -> Option<&'a str> {
        let position = self
            .modifiers
            .iter()
            .position(|modifier| modifier.0 == name)?;
        Some(self.modifiers.remove(position).1)
    }

    pub fn take_integer(&mut self, name: &str) -> Parsed<Option<i64>> {
        self.take(name).map(integer).transpose()
    }

    /// Takes a modifier of the form `name:[1,0,2]`.
    pub fn take_list(&mut self, name: &str) -> Parsed<Option<Vec<i64>>> {
        let items = |list: &str| {
            list.trim_matches(['[', ']'])
                .split(',')
                .map(integer)
                .collect()
        };
        self.take(name).map(items).transpose()
    }

    pub fn next_operand(&mut self) -> Parsed<&'a str> {
        if self.operands.is_empty() {
            return Err("an operand is missing".into());
        }
        Ok(self.operands.remove(0))
    }
}

pub(crate) fn integer(text: &str) -> Parsed<i64> {
    let (sign, digits) = text
        .strip_prefix('-')
        .map_or((1, text), |digits| (-1, digits));
    match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    }
    .map(|magnitude| (magnitude as i64).wrapping_mul(sign))
    .map_err(|_| format!("operand `{text}` is not supported"))
}

/// The text between `name(` and `)`.
pub(crate) fn argument_of<'a>(name: &str, text: &'a str) -> Option<&'a str> {
    text.strip_prefix(name)?
        .strip_prefix('(')?
        .strip_suffix(')')
}

/// The first number and the length of `v7`, `s[4:7]` and the like.
pub(crate) fn register_range(prefix: &str, text: &str) -> Option<(usize, usize)> {
    let numbers = text.strip_prefix(prefix)?.trim_matches(['[', ']']);
    let (first, last) = numbers.split_once(':').unwrap_or((numbers, numbers));
    let (first, last) = (first.parse().ok()?, last.parse::<usize>().ok()?);
    Some((first, last.checked_sub(first)? + 1))
}

/// Strips the float modifiers from an operand: its bare text, then `abs` and `neg`.
pub(crate) fn sign_modifiers(text: &str) -> (&str, bool, bool) {
    let negated = argument_of("neg", text).or_else(|| {
        text.strip_prefix('-')
            .filter(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    });
    let text = negated.unwrap_or(text);
    let absolute = argument_of("abs", text).or_else(|| text.strip_prefix('|')?.strip_suffix('|'));
    let text = absolute.unwrap_or(text);
    (
        argument_of("lit", text).unwrap_or(text),
        absolute.is_some(),
        negated.is_some(),
    )
}
