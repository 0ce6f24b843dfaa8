//! From tokens to statements.

use super::lexer::{Token, tokens};
use super::{
    Action, Argument, Arithmetic, Binary, Comparison, Expression, Form, Literal, Statement, Unary,
};
use crate::error::{Checked, refuse};
use crate::limits::{MAX_DEPTH, VERSION};
use crate::names::suggest;

pub(crate) const KEYWORDS: &[&str] = &[
    "poke", "let", "expect", "wait", "within", "repeat", "as", "end", "and", "or", "not",
    "contains",
];

/// Words that start a statement but are not reserved, since `poke 1` scripts may use them as names.
pub(crate) const UNRESERVED_KEYWORDS: &[&str] = &["test", "include"];

/// How tightly a comparison binds. See [`operator`].
const COMPARING: u8 = 3;

/// `offset` is added to the line numbers in the statements, but not to that of a problem.
pub(crate) fn parse(source: &str, offset: usize) -> Checked<Vec<Statement>> {
    // A newer script may hold tokens that this version has never heard of.
    let has_code = |(text, _): &(&str, usize)| tokens(text).is_ok_and(|tokens| tokens.len() > 2);
    if let Some((first, line)) = super::lines(source).zip(1..).find(has_code)
        && let [(Token::Name(name), _), (Token::Literal(version), _), ..] = &tokens(first)?[..]
        && name == "poke"
        && !matches!(version, Literal::Number(1..=VERSION))
    {
        refuse!(
            line,
            "this ehca reads scripts from `poke 1` to `poke {VERSION}`, and no other version"
        );
    }
    let mut parser = Parser {
        tokens: tokens(source)?,
        next: 0,
        depth: 0,
        loops: 0,
        version: VERSION,
        offset,
    };
    parser.skip_blank_lines();
    if parser.take("poke") {
        let Token::Literal(Literal::Number(version @ 1..=VERSION)) = parser.advance() else {
            refuse!(parser.line(), "the version is written `poke {VERSION}`");
        };
        parser.version = version;
        parser.end_line()?;
    }
    parser.block(None)
}

/// Whether a bracket, a loop or a test is still open, so that a shell should read another line.
pub fn is_unfinished(source: &str) -> bool {
    let (mut brackets, mut blocks) = (0, 0);
    let tokens = tokens(source).unwrap_or_default();
    for (index, (token, _)) in tokens.iter().enumerate() {
        match token {
            Token::Symbol("(" | "[") => brackets += 1,
            Token::Symbol(")" | "]") => brackets -= 1,
            _ if text_after("test", &tokens[index..]).is_some() => blocks += 1,
            Token::Name(name) => blocks += i32::from(name == "repeat") - i32::from(name == "end"),
            _ => {}
        }
    }
    brackets > 0 || blocks > 0
}

/// `test` and `include` are statements only before text, so older scripts can have them as variables.
fn text_after<'a>(word: &str, tokens: &'a [(Token, usize)]) -> Option<&'a str> {
    match tokens {
        [
            (Token::Name(name), _),
            (Token::Literal(Literal::Text(text)), _),
            ..,
        ] if name == word => Some(text),
        _ => None,
    }
}

/// An operator, and how tightly it binds.
fn operator(word: &str) -> Option<(Binary, u8)> {
    let compare = |comparison| (Binary::Compare(comparison), COMPARING);
    let compute = |arithmetic, level| (Binary::Arithmetic(arithmetic), level);
    Some(match word {
        "or" => (Binary::Or, 1),
        "and" => (Binary::And, 2),
        "==" => compare(Comparison::Equal),
        "!=" => compare(Comparison::Unequal),
        "<" => compare(Comparison::Less),
        "<=" => compare(Comparison::AtMost),
        ">" => compare(Comparison::Greater),
        ">=" => compare(Comparison::AtLeast),
        "contains" => compare(Comparison::Contains),
        "|" => compute(Arithmetic::Or, 4),
        "^" => compute(Arithmetic::Xor, 5),
        "&" => compute(Arithmetic::And, 6),
        "<<" => compute(Arithmetic::ShiftLeft, 7),
        ">>" => compute(Arithmetic::ShiftRight, 7),
        "+" => compute(Arithmetic::Add, 8),
        "-" => compute(Arithmetic::Subtract, 8),
        "*" => compute(Arithmetic::Multiply, 9),
        "/" => compute(Arithmetic::Divide, 9),
        "%" => compute(Arithmetic::Remainder, 9),
        _ => return None,
    })
}

struct Parser {
    tokens: Vec<(Token, usize)>,
    next: usize,
    depth: usize,
    loops: usize,
    version: u64,
    /// How many lines the files before this one have.
    offset: usize,
}

impl Parser {
    fn peek(&self) -> &Token {
        &self.tokens[self.next].0
    }

    fn line(&self) -> usize {
        self.tokens[self.next].1
    }

    /// The next name or symbol.
    fn word(&self) -> &str {
        match self.peek() {
            Token::Name(name) => name,
            Token::Symbol(symbol) => symbol,
            _ => "",
        }
    }

    fn advance(&mut self) -> Token {
        let token = self.peek().clone();
        self.next += usize::from(token != Token::EndOfScript);
        token
    }

    fn take(&mut self, word: &str) -> bool {
        let found = self.word() == word;
        self.next += usize::from(found);
        found
    }

    fn unexpected<T>(&self, wanted: &str) -> Checked<T> {
        refuse!(self.line(), "expected {wanted}, found {}", self.peek())
    }

    fn close(&mut self, bracket: &str, opened: usize) -> Checked<()> {
        if self.take(bracket) {
            return Ok(());
        }
        let wanted = if bracket == ")" { "`,` or `)`" } else { "`]`" };
        match self.line() {
            line if line == opened => self.unexpected(wanted),
            _ => self.unexpected(&format!("{wanted} for the bracket on line {opened}")),
        }
    }

    fn name(&mut self) -> Checked<String> {
        match self.peek().clone() {
            Token::Name(name) => {
                self.next += 1;
                Ok(name)
            }
            _ => self.unexpected("a name"),
        }
    }

    fn new_name(&mut self) -> Checked<String> {
        if KEYWORDS.contains(&self.word()) {
            refuse!(
                self.line(),
                "{} is a keyword: choose another name",
                self.peek()
            );
        }
        self.name()
    }

    fn skip_blank_lines(&mut self) {
        while *self.peek() == Token::EndOfLine {
            self.next += 1;
        }
    }

    fn at_end_of_line(&self) -> bool {
        matches!(self.peek(), Token::EndOfLine | Token::EndOfScript)
    }

    fn end_line(&mut self) -> Checked<()> {
        if !self.at_end_of_line() {
            return self.unexpected("the end of the line");
        }
        self.skip_blank_lines();
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Checked<T>) -> Checked<T> {
        if self.depth == MAX_DEPTH {
            refuse!(
                self.line(),
                "brackets and loops nest at most {MAX_DEPTH} deep"
            );
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Statements up to the end of the script, or of the loop or test that a word has opened on a line.
    fn block(&mut self, opened: Option<(&str, usize)>) -> Checked<Vec<Statement>> {
        let mut statements = Vec::new();
        loop {
            let line = self.line();
            match (self.take("end"), opened) {
                (true, Some(_)) => return Ok(statements),
                (true, None) => refuse!(line, "this `end` has no `repeat` or `test`"),
                _ if *self.peek() != Token::EndOfScript => {}
                (_, Some((word, line))) => refuse!(line, "this `{word}` has no `end`"),
                (_, None) => return Ok(statements),
            }
            let action = self.action(line)?;
            self.end_line()?;
            let line = line + self.offset;
            statements.push(Statement { line, action });
        }
    }

    /// The text of a `test` or an `include`, if that is the next statement.
    fn take_with_text(&mut self, word: &str) -> Checked<Option<String>> {
        let Some(text) = text_after(word, &self.tokens[self.next..]).map(String::from) else {
            return Ok(None);
        };
        if self.version < 2 {
            refuse!(self.line(), "`{word}` needs `poke 2`");
        }
        if self.loops > 0 {
            refuse!(self.line(), "`{word}` cannot be inside a loop");
        }
        self.next += 2;
        Ok(Some(text))
    }

    fn action(&mut self, line: usize) -> Checked<Action> {
        if let Some(path) = self.take_with_text("include")? {
            Ok(Action::Include(path))
        } else if let Some(name) = self.take_with_text("test")? {
            self.end_line()?;
            let body = self.nested(|parser| parser.block(Some(("test", line))))?;
            Ok(Action::Test(name, body))
        } else if self.take("let") {
            let name = self.new_name()?;
            if !self.take("=") {
                return self.unexpected("`=`");
            }
            Ok(Action::Let(name, self.expression()?))
        } else if self.take("expect") {
            Ok(Action::Expect(self.condition()?))
        } else if self.take("wait") {
            let condition = self.condition()?;
            let limit = self.take("within").then(|| self.expression());
            Ok(Action::Wait(condition, limit.transpose()?))
        } else if self.take("repeat") {
            let count = self.expression()?;
            let counter = self.take("as").then(|| self.new_name()).transpose()?;
            self.end_line()?;
            self.loops += 1;
            let body = self.nested(|parser| parser.block(Some(("repeat", line))))?;
            self.loops -= 1;
            Ok(Action::Repeat(count, counter, body))
        } else if self.take("poke") {
            refuse!(line, "`poke {VERSION}` must be the first statement")
        } else {
            let first = self.expression()?;
            match &first.form {
                _ if self.take("=") => Ok(Action::Assign(first, self.expression()?)),
                Form::Name(name) if !self.at_end_of_line() => {
                    if matches!(&**name, "test" | "include") {
                        refuse!(line, "`{name}` takes text in quotes");
                    }
                    let functions = crate::functions::all().map(|function| function.name);
                    let names = KEYWORDS.iter().copied().chain(functions);
                    match crate::functions::find(name) {
                        Some(_) => refuse!(line, "arguments go in brackets: {name}(...)"),
                        None => refuse!(line, "unknown statement `{name}`{}", suggest(name, names)),
                    }
                }
                _ => Ok(Action::Evaluate(first)),
            }
        }
    }

    fn condition(&mut self) -> Checked<Expression> {
        let condition = self.expression()?;
        if self.word() == "=" {
            refuse!(self.line(), "`=` stores; compare with `==`");
        }
        Ok(condition)
    }

    fn expression(&mut self) -> Checked<Expression> {
        self.binary(0)
    }

    /// An expression whose operators bind more tightly than `floor`.
    fn binary(&mut self, floor: u8) -> Checked<Expression> {
        let mut left = self.nested(Self::unary)?;
        while let Some((binary, level)) = operator(self.word()).filter(|&(_, level)| level > floor)
        {
            self.next += 1;
            let right = self.nested(|parser| parser.binary(level))?;
            if level == COMPARING && operator(self.word()).is_some_and(|next| next.1 == level) {
                refuse!(self.line(), "join two comparisons with `and`");
            }
            left = self.build(
                left.line - self.offset,
                Form::Binary(binary, left.into(), right.into()),
            )?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Checked<Expression> {
        let line = self.line();
        let (unary, operand) = if self.take("not") {
            (Unary::Not, self.binary(COMPARING - 1)?)
        } else if self.take("-") {
            (Unary::Negate, self.nested(Self::unary)?)
        } else if self.take("~") {
            (Unary::Invert, self.nested(Self::unary)?)
        } else {
            return self.postfix();
        };
        self.build(line, Form::Unary(unary, operand.into()))
    }

    fn postfix(&mut self) -> Checked<Expression> {
        let mut value = self.primary()?;
        loop {
            let line = self.line();
            let form = if self.take(".") {
                Form::Member(value.into(), self.name()?)
            } else if self.take("[") {
                let form = self.subscript(value.into())?;
                self.close("]", line)?;
                form
            } else {
                return Ok(value);
            };
            value = self.build(line, form)?;
        }
    }

    fn subscript(&mut self, of: Box<Expression>) -> Checked<Form> {
        let mut start = None;
        if !self.take("..") {
            let index = self.expression()?.into();
            if !self.take("..") {
                return Ok(Form::Index(of, index));
            }
            start = Some(index);
        }
        let end = (self.word() != "]").then(|| self.expression());
        Ok(Form::Slice(of, [start, end.transpose()?.map(Box::new)]))
    }

    fn primary(&mut self) -> Checked<Expression> {
        let line = self.line();
        if self.take("(") {
            let inner = self.expression()?;
            return self.close(")", line).map(|()| inner);
        }
        let form = match self.peek().clone() {
            Token::Literal(literal) => {
                self.next += 1;
                Form::Literal(literal)
            }
            // `AND` and `OR` are also the names of reductions, so only statements are refused here.
            Token::Name(name) if !["let", "expect", "wait", "repeat", "end"].contains(&&*name) => {
                self.next += 1;
                if self.take("::") {
                    Form::Constant(name, self.name()?)
                } else if self.take("(") {
                    Form::Call(name, self.arguments(line)?)
                } else {
                    Form::Name(name)
                }
            }
            _ => return self.unexpected("a value"),
        };
        self.build(line, form)
    }

    fn arguments(&mut self, opened: usize) -> Checked<Vec<Argument>> {
        let mut arguments = Vec::new();
        while self.word() != ")" {
            let after = self.tokens.get(self.next + 1).map(|(token, _)| token);
            let is_named = after == Some(&Token::Symbol("="));
            let name = is_named.then(|| self.name()).transpose()?;
            self.next += usize::from(is_named);
            let value = self.expression()?;
            arguments.push(Argument { name, value });
            if !self.take(",") {
                break;
            }
        }
        self.close(")", opened).map(|()| arguments)
    }

    /// Bounds a tree's height, since everything that walks it recurses.
    fn build(&self, line: usize, form: Form) -> Checked<Expression> {
        let below = match &form {
            Form::Literal(_) | Form::Name(_) | Form::Constant(..) => 0,
            Form::Call(_, arguments) => {
                (arguments.iter()).fold(0, |most, a| a.value.depth.max(most))
            }
            Form::Member(of, _) | Form::Unary(_, of) => of.depth,
            Form::Index(left, right) | Form::Binary(_, left, right) => left.depth.max(right.depth),
            Form::Slice(of, ends) => {
                (ends.iter().flatten()).fold(of.depth, |most, e| e.depth.max(most))
            }
        };
        if below == MAX_DEPTH {
            refuse!(
                line,
                "an expression is at most {MAX_DEPTH} operations deep: split it with `let`"
            );
        }
        let depth = below + 1;
        let line = line + self.offset;
        Ok(Expression { line, form, depth })
    }
}
