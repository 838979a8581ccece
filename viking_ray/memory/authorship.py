"""Separates a sender's own words from text that they paste, quote, forward or hand over to be worked on.

Where the end of such text is not marked, it is taken to run to the end of the message: a missed statement is still
found in the transcript, while a false memory is recalled as the user's own.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from viking_ray.memory.statements import statement_of
from viking_ray.parsing.outline import sentences

PLACEHOLDER = "\ufffc"  # Stands where foreign text was removed.
POSTSCRIPT_CHARS = 200  # A last paragraph that is shorter may be a request about the text above it.
QUOTATION = re.compile(
    r'"[^"]{1,4000}"|“[^“”]{1,4000}”|「[^「」]{1,4000}」|『[^『』]{1,4000}』|«[^«»]{1,4000}»|`[^`\n]{1,4000}`'
    r"|(?<!\w)['‘](?=\w)(?:[^'‘’\n]|(?<=\w)['’](?=\w)){1,1000}['’](?!\w)"
)
_TAGS = (
    r"pasted[-_]?\w*|paste|quoted?|blockquote|e-?mail|letter|documents?|doc|text|article|attachment|file(?:_contents?)?"
    r"|transcript|source|excerpt|example|draft|review|ide_selection|untrusted\w*"
)
_DELIMITED = re.compile(
    # A paste may contain a closing tag of its own, so one with an id ends only at the tag with that id.
    r"<pasted_content (?P<id>id=\"[^\"\n]{0,200}\")[^<>]{0,200}>.*?(?:</pasted_content (?P=id)\s*>|\Z)"
    rf"|<(?P<tag>{_TAGS})(?:\s[^<>]{{0,500}})?>.*?(?:</(?P=tag)(?:\s[^<>]{{0,500}})?>|\Z)"
    r"|(?P<fence>`{3,20}|~{3,20}|\"{3}|'{3}).*?(?:(?P=fence)|\Z)"
    r"|^[-=]{2,20} ?(?:begin|start)\b[^\n]*\n.*?(?:^[-=]{2,20} ?end\b[^\n]*|\Z)"
    r"|^(?: {0,3}>|\t| {4}| {1,3}(?:File \"|at )|Traceback \(|[\w.]{1,200}(?:Error|Exception)\b)[^\n]*",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
# The first line of a forwarded message or of a letter to someone else, a heading, or a horizontal rule.
_DOCUMENT_START = re.compile(
    r"^[ \t]*(?:[-=_ ]{0,20}(?:(?:begin )?forwarded message|original message|转发的?邮件|原始邮件)"
    r"|#{1,6} (?!about me|my )\w|(?:from|subject|fwd?|发件人|主题) ?[:：]|on [^\n]{5,120} wrote:|[-=_*]{3,80}[ \t]*$"
    r"|(?:dear|hi|hello|hey) (?!(?:claude|assistant|there|again|chatgpt|codex|gemini)\b)\w[\w .]{0,30}[,:][ \t]*$"
    r"|dear (?:sir|madam|mrs?|ms|dr|hiring)\b|to whom it may concern|(?:尊敬的|亲爱的|各位)[^\n]{1,20}[:：，,])",
    re.MULTILINE | re.IGNORECASE,
)
_GREETING = re.compile(r"^(?:hello|hi|good \w+|您好|你好)[,，!！:：]?[ \t]*$", re.MULTILINE | re.IGNORECASE)
_SIGN_OFF = re.compile(r"^(?:(?:\w+ )?regards|sincerely|yours \w+|best(?: wishes)?,|此致|祝好)", re.M | re.I)
_SENTENCE = re.compile(r"[^\n]+?(?:[.!?:](?=\s)|[。！？：]|(?<=[\u3400-\u9fff]):|$)", re.MULTILINE)
# Words in front of a colon after which the sender goes on speaking for themselves.
_OWN_LABEL = re.compile(
    r"\b(?:remember|memori[sz]e|in mind|forget|about (?:me|myself)|from now on|going forward|for the record"
    r"|(?:my|our|some|few|two|three|ground|house) (?:\w+ )?(?:preferences?|rules?|details|facts|conventions))\b"
    r"|^\W*(?:(?:a|an|one|quick|small|another|more|last|just|please|oh|and|also|new|big|good|sorry"
    r"|two|three|few|couple|of|some),? )*"
    r"(?:note|correction|update|edit|fyi|btw|by the way|p\.?s\.?|also|important|reminder|rules?|things?|context|news"
    r"|background|preferences?|heads[- ]up|actually|decision|question|task|typo"
    r"|clarification|to be clear|to clarify|user|me)\W*$"
    r"|记住|记一下|别忘了|更正|纠正|更新一下|关于我|自我介绍|我的(?:偏好|习惯|情况)|注意|补充|另外|对了|提醒|从现在",
    re.IGNORECASE,
)
_TEXT_TASK = re.compile(
    r"\b(?:translat(?:e|ion)|proof-?read|re-?write|rephrase|reword|paraphrase|summari[sz]e|polish|transcribe"
    r"|spell-?check|(?:fix|check|correct) (?:the |my )?(?:grammar|spelling|punctuation|typos)"
    r"|how (?:do|would) (?:you|I) say)\b"
    r"|翻译|[译翻]成|文怎么写|润色|校对|改写|总结|概括|怎么说",
    re.IGNORECASE,
)
_WEAK_TEXT_TASK = re.compile(
    r"\b(?:improve|shorten|edit|review|grade|rate|check|extract|classify|analy[sz]e|explain|read|reply|respond|correct"
    r"|format|convert|critique|feedback|look at)\b|改|看看|看一下|回复|检查|分析|提取|点评",
    re.IGNORECASE,
)
_TEXT_NOUN = re.compile(
    r"\b(?:e-?mail|letter|message|text|note|post|(?<!^)review|bio|essay|paragraph|sentence|draft"
    r"|comment|article|tweet|cv"
    r"|r[eé]sum[eé]|transcript|excerpt|passage|story|poem|speech|ticket|profile|section|homework|intro(?:duction)?"
    r"|DM|chat|thread|application|lyric|script|quote|ad)s?\b|邮件|简历|文章|作文|短信|消息|留言"
    r"|帖子|评论|段话|句话|文字|文案",
    re.IGNORECASE,
)
# It points to text that the message itself contains.
_DEICTIC = re.compile(
    r"\b(?:(?:this|these)(?! (?:project|repo\w*|code ?base|app|week|month|year|morning|time|way)\b)"
    r"|following|below|here(?:['’]s| is| are))\b|这(?!个?项目|次|周)|以下|下面|如下",
    re.IGNORECASE,
)
# Each of these introduces text, or asks about it, whatever else its sentence says.
_TEXT_CUE = re.compile(
    r"\b(?:as follows|grammar|came from|is it written"
    r"|pasted|pasting|the following|tl;? ?dr|typos|backstory|what (?:\w+ ){1,3}(?:wrote|said|sent)"
    r"|what does this (?:mean|say)|say (?:it|that) in"
    r"|(?:this|following) (?:in|into|to) (?-i:[A-Z])\w+|(?:got|found|received|saw|sent (?:me|us)|wrote|forwarded) this"
    r"|make (?:this|that) (?:sound|\w+er|more|less)|is this (?:an? )?(?:scam|spam|phishing|legit\w*|rude|polite))\b"
    r"|^\W*(?:any )?(?:thoughts|opinions|feedback)\W*$|发来|语病|语气|错别字|什么意思",
    re.IGNORECASE,
)
# Each of these makes it likely that several sentences on the lines below are someone else's.
_THIRD_PARTY_CUE = re.compile(
    r"\b(?:s?he|her|him|his|they|them|their|tone|wording|sample|template|prompt|lines?|respon\w+|apology)\b"
    r"|\b(?:is|are|with|says?)$|[他她]|别人|对方",
    re.IGNORECASE,
)
_THIS_RULE = re.compile(r"\bthis (?:rule|instruction|prompt|line)\?", re.IGNORECASE)
_SALUTATION = re.compile(r"\s*(?:(?:hello|hi|hey|dear|greetings|good (?:morning|afternoon))\b|大家好|[您你]好)", re.I)
_ABOUT_SELF = re.compile(r"\b(?:I|me|myself)\b|自我", re.IGNORECASE)
_SELF_INTRODUCTION = re.compile(r"\bmy name is\b|我叫", re.IGNORECASE)
_REMEMBER_ONE_LINE = re.compile(r"(?:please )?remember (?:this:\s*|that )(?!.*<pasted_content)(.*)", re.IGNORECASE)
_OWN_CONTINUATION = re.compile(r"\s*(?:(?:also|and|btw|by the way|oh|from now on|remember that)\b|另外|对了)", re.I)
_FICTION = re.compile(
    r"^\W*(?:(?:please|now|ok|let['’]s|can you),? )*(?:pretend|imagine|suppose|role-?play|play a game"
    r"|hypothetically|(?:act|speak) as"
    r"|(?:write|continue) (?:\w+ ){1,3}(?:story|poem|monologue|dialogue|scene|novel))\b|假装|假设|扮演"
    r"|写.{0,6}(?:小说|故事|剧本|台词)",
    re.IGNORECASE,
)
_BACK_REFERENCE = re.compile(r"\b(?:above|preceding)\b|^\^|上面|以上|上述", re.IGNORECASE)
_PRONOUN_OBJECT = re.compile(r"\b(?:this|that|it|(?:in)?to [A-Z]\w+)\b|这[段句]|[成为].[文语]")
_REPLY_REQUEST = re.compile(
    r"\b(?:(?:what|how) \w+ (?:I|you) (?:reply|respond|answer)|(?:draft"
    r"|write) an? (?:\w+ )?(?:reply|response|answer))\b"
    r"|怎么回|帮我回复",
    re.IGNORECASE,
)
_OWN_OBJECT = re.compile(r"\b(?:the|my|our|today)\b|___|的", re.IGNORECASE)  # Underscores stand for a quotation.
_PROGRAM_OUTPUT = re.compile(r"\b(?:errors?|logs?|output|trace(?:back)?|command|fails?)\b|报错|日志", re.IGNORECASE)
_STANDING_RULE = re.compile(r"\b(?:always|never|from now on|prefer|remember)\b|以后|总是|记住|喜欢", re.IGNORECASE)
_REPORTED_SPEECH = re.compile(
    r"(?<!\bI )(?<!\bwe )\b(?:said|says|wrote|writes|replied|told (?:me|us)|texted|reads|was like|goes)(?: that)?,"
    r"|\b(?:this|following) (?!is\b)\w[^\n]{0,60} (?:--?|[–—]) "
    r"|\baccording to [^,]{1,40},|\b(?:tell|text|message) (?:him|her|them) (?:that )?(?=I\b)"
    r"|(?<![我来话是实])(?:说|写道|告诉我)[，,]",
    re.IGNORECASE,
)
_SPEECH_VERB = re.compile(r"\b(?:said|says|wrote|writes|replied|told|texted|reads|sent|from)\b|[说写发]|告诉", re.I)
_NEW_SENTENCE = re.compile(r" *(?:[A-Z]|我|你好|您好|大家|各位|以后|请记住)")
_SPEECH = re.compile(r"\b(?:I|my|me|we|our|always|never|remember|from now on)\b|我|以后|永远|记住", re.IGNORECASE)
_UNCLOSED_QUOTE = re.compile(r'^[ \t]*["“「]', re.MULTILINE)

_ATTRIBUTION = re.compile(r", (?:said|says|wrote|writes) [A-Z]|, (?:s?he|they|[A-Z]\w+) (?:said|says|wrote|writes)\W*$")
_JOKE = re.compile(r"\W*(?:(?:just|only|I['’]m) (?:kidding|joking)|jk)\b|开玩笑", re.IGNORECASE)
_FIRST_WORDS = re.compile(r"^\W*(?:(?:hello|hi|hey|also|and|btw|by the way),? )?", re.IGNORECASE)
# These are the sentences that may stand in front of the sender's own statements: they introduce no text.
_COURTESY = re.compile(
    r"^\W*(?:thanks|thank you|nice|ok(?:ay)?|sure|yes|no|sorry|great|perfect|cool|(?:looks |sounds )?good"
    r"|(?:\w+ )?(?:update|news)(?=\W*$)|that (?:\w+ )?(?:work|help)\w*)\b"
    r"|\b(?:in mind|myself|(?:quick|short) intro|got (?:it|that)"
    r"|(?:remember|note|save|store|follow) (?:it|that|this|these))\b|谢谢|好的|自我",
    re.IGNORECASE,
)
_OWN_TASK = re.compile(
    r"^\W*(?:(?:please|now|can you|could you|help me|let['’]s) )*"
    r"(?:I|my|we|add|answer|book|build|create|debug|deploy|find|fix"
    r"|implement|plan|recommend|refactor|run|set up|suggest|update|the (?:tests?|build))\b|^(?:我|帮我)",
    re.IGNORECASE,
)
_OTHER_PERSON = re.compile(r"\b(?:s?he|her|him|his|they|them|their|said|wrote|sent|found|received)\b|[他她]", re.I)
_FIRST_PERSON = re.compile(r"\b(?:I|me|my)\b|我", re.IGNORECASE)
# Its object is not named, and so is the text next to it.
_IMPLICIT_OBJECT = re.compile(
    r"^\^|^(?:in|into|to) (?-i:[A-Z])|\b(?:this|these) (?:\w+ ){0,2}(?:ok(?:ay)?|good|right|correct|fine|clear)\b"
    r"|\w (?:it|this|that|these)(?:\W*$| (?:up|down|out|in|into|to|for|as|an?|more|less|sound|look|read|\w+er)\b)"
    r"|\b(?:his|her|their|candidate|applicant|author|sender|writer|person|guy)\b"
    r"|\b(?:does|is|should|would|did|can) (?:s?he|they)\b",
    re.IGNORECASE,
)


class Authorship(NamedTuple):
    own: str  # With PLACEHOLDER for each foreign part.
    foreign: str


def split_authorship(text: str) -> Authorship:
    """Split a user's message into their own words and everything else."""
    if (request := _REMEMBER_ONE_LINE.fullmatch(text.strip())) and len(sentences(request[1])) == 1:
        return Authorship(text, "")
    foreign: list[str] = []

    def remove_block(match: re.Match[str]) -> str:
        foreign.append(match[0])
        return f"\n{PLACEHOLDER}\n"

    def remove_speech(match: re.Match[str]) -> str:
        """A quotation stays if it is only a term, or is part of a rule or of a request to remember."""
        sentence_start = re.split(r"[.!?]\s|[\n。！？]", match.string[max(match.start() - 200, 0) : match.start()])[-1]
        if "\n" not in match[0] and (not _SPEECH.search(match[0]) or _STANDING_RULE.search(sentence_start)):
            return match[0]
        foreign.append(match[0])
        return PLACEHOLDER + "\n" * (match[0][-2] in ".!?。！？\n")

    text = _DELIMITED.sub(remove_block, text.replace("\r\n", "\n").replace(PLACEHOLDER, ""))
    text = QUOTATION.sub(remove_speech, text)
    own, position = [], 0
    for start, end in _find_undelimited_spans(text):
        own += [text[position : max(start, position)], f"\n{PLACEHOLDER}\n"]
        foreign.append(text[start:end])
        position = end
    text = "".join([*own, text[position:]])
    if span := _find_framed_span(text):
        foreign.append(text[span[0] : span[1]])
        text = f"{text[: span[0]]}\n{PLACEHOLDER}\n{text[span[1] :]}"
    return Authorship(text, "\n".join(foreign))


def is_courtesy(sentence: str) -> bool:
    """True for thanks, a greeting, or a label of the sender's own words."""
    return bool(_COURTESY.search(sentence) or _SALUTATION.match(sentence) or _OWN_LABEL.search(sentence))


def _may_introduce_text(sentence: str) -> bool:
    """False only for a courtesy, or a sentence about the sender or their work that mentions no text."""
    if is_courtesy(sentence):
        return False
    return not _OWN_TASK.match(sentence) or any(cue.search(sentence) for cue in (_TEXT_NOUN, _OTHER_PERSON))


def _find_framed_span(text: str) -> tuple[int, int] | None:
    """Return the span of the statements that the sentences around them may treat as a text.

    The words that can introduce a paste cannot be listed, so this accepts only the sentences that are known not to.
    """
    matches = [match for match in _SENTENCE.finditer(text) if match[0].strip(f" \t{PLACEHOLDER}")]
    counts = [_count_statements(match[0].strip()) for match in matches] if len(matches) > 1 else []
    if not (indexes := [index for index, count in enumerate(counts) if count]):
        return None
    first, last = indexes[0], indexes[-1]
    start, end = matches[first].start(), matches[last].end()
    delimited_index = text.rfind(PLACEHOLDER, 0, start)  # The sentences in front of a delimited text introduce that.
    leading = [match for match in matches[:first] if match.start() > delimited_index]
    # A single statement may follow any sentence of its own paragraph.
    paragraph_start = text.rfind("\n\n", 0, start) + 2
    is_below = bool(leading) and paragraph_start > leading[0].end()
    is_continuation = _OWN_CONTINUATION.match(text, paragraph_start if is_below else start)
    is_in_doubt = (is_below or sum(counts) > 1) and not is_continuation
    if is_in_doubt and any(_may_introduce_text(match[0].strip()) for match in leading):
        return start, len(text)
    if sum(counts) < 2:
        return None
    paragraph_end = text.find("\n\n", end)
    for match in matches[last + 1 :] if PLACEHOLDER not in text else ():
        sentence = match[0].strip()
        if _COURTESY.search(sentence) or _FIRST_PERSON.search(sentence):
            continue
        is_question_below = sentence.endswith(("?", "？")) and 0 <= paragraph_end < match.start()
        if _IMPLICIT_OBJECT.search(sentence) or (is_question_below and _may_introduce_text(sentence)):
            return start, end
    return None


def _count_statements(sentence: str) -> int:
    clauses = _FIRST_WORDS.sub("", sentence).split(" and ") if _SPEECH.search(sentence) else []
    return sum(bool(statement_of(clause).kind) for clause in clauses)


def _find_undelimited_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield, in order, the spans of foreign text that only the words around it mark as such."""
    limit = _find_document_start(text)
    quotations = QUOTATION.sub(lambda match: "_" * len(match[0]), text)
    if unclosed := _UNCLOSED_QUOTE.search(quotations, 0, limit):
        limit = unclosed.start()
    spans: list[tuple[int, int]] = []
    position, last_paragraph = 0, text.rstrip().rfind("\n\n")
    while match := _SENTENCE.search(quotations, position, limit):
        sentence, position = match[0].strip(), match.end()
        is_last = not text[position : position + 200].strip()
        is_postscript = 0 < last_paragraph <= match.start() and len(text) - last_paragraph < POSTSCRIPT_CHARS
        if is_postscript and _is_about_text_above(sentence):
            spans = [(0, last_paragraph)]
        elif _refers_backwards(sentence, is_last) or _JOKE.match(sentence):
            spans = [(0, match.start())]
        elif _ATTRIBUTION.search(sentence):
            spans.append(match.span())
        elif speech := _REPORTED_SPEECH.search(match[0]):
            spans.append((match.start() + speech.end(), position := _find(text, "\n", position, limit)))
        elif not is_last and (end := _find_introduced_end(text, sentence, match.start(), position, limit)):
            spans.append((position, end))
            position = end
    yield from spans
    if limit < len(text):
        yield limit, len(text)


def _find_document_start(text: str) -> int:
    starts = [len(text)]
    if header := _DOCUMENT_START.search(text):
        below = text[header.end() :].strip()
        is_request_below = len(below) < POSTSCRIPT_CHARS and len(sentences(below)) == 1 and _is_about_text_above(below)
        starts.append(0 if is_request_below else header.start())
    if (greeting := _GREETING.search(text)) and _SIGN_OFF.search(text, greeting.end()):
        starts.append(greeting.start())
    return min(starts)


def _is_about_text_above(sentence: str) -> bool:
    """True if `sentence`, of a short last paragraph, asks for work on the paragraphs above it."""
    if _STANDING_RULE.search(sentence) or PLACEHOLDER in sentence or sentence.endswith((":", "：")):
        return False
    asks_for_reply = _REPLY_REQUEST.search(sentence) and " to my " not in sentence
    return _is_task_without_object(sentence) or bool(asks_for_reply or _TEXT_CUE.search(sentence))


def _is_task_without_object(sentence: str) -> bool:
    """Tell "Translate into French" from "Summarize the release notes"."""
    return bool(_TEXT_TASK.search(sentence)) and not _OWN_OBJECT.search(_TEXT_TASK.sub("", sentence))


def _refers_backwards(sentence: str, is_last: bool) -> bool:
    """True if `sentence` asks for work on the text in front of it."""
    if _STANDING_RULE.search(sentence) or PLACEHOLDER in sentence:
        return False
    if _BACK_REFERENCE.search(sentence):
        cues = (_TEXT_TASK, _WEAK_TEXT_TASK, _TEXT_NOUN, _TEXT_CUE, _SPEECH_VERB)
        return any(cue.search(sentence) for cue in cues)
    if not is_last:
        return False
    if _TEXT_TASK.search(sentence):
        return bool(_PRONOUN_OBJECT.search(sentence)) and not _OWN_OBJECT.search(sentence)
    is_about_text = _DEICTIC.search(sentence) and _TEXT_NOUN.search(sentence)
    return bool(is_about_text) or _is_about_text_above(sentence)


def _introduces_text(sentence: str, following: str, ends_line: bool) -> bool:
    """True if `sentence`, which has no colon at its end, hands over the text that follows it."""
    if _STANDING_RULE.search(sentence):
        return False
    is_deictic, has_noun = bool(_DEICTIC.search(sentence)), bool(_TEXT_NOUN.search(sentence))
    if _TEXT_CUE.search(sentence) or (is_deictic and has_noun):
        return True
    if _is_task_without_object(sentence) or _REPLY_REQUEST.search(sentence):
        return True
    is_greeting = len(sentence) < 30 and _SALUTATION.match(sentence)
    if is_greeting or _OWN_CONTINUATION.match(following):
        return False
    if _SALUTATION.match(following) and len(sentence) > 12:  # Nobody greets in the middle of their own message.
        return True
    has_task = bool(_TEXT_TASK.search(sentence) or _WEAK_TEXT_TASK.search(sentence))
    if not ends_line:
        return (has_noun and has_task and not _TEXT_TASK.search(sentence)) or bool(_THIS_RULE.search(sentence))
    if _TEXT_TASK.search(sentence) or (has_noun and has_task) or (is_deictic and not sentence.endswith("!")):
        return True
    has_cue = has_noun or has_task or _SPEECH_VERB.search(sentence) or _THIRD_PARTY_CUE.search(sentence)
    if len(sentences(following)) > 1:
        return bool(has_cue or (_SELF_INTRODUCTION.search(following) and not _ABOUT_SELF.search(sentence)))
    return bool(has_cue and _SELF_INTRODUCTION.search(following))


def _find_introduced_end(text: str, sentence: str, start: int, end: int, limit: int) -> int | None:
    """Return where the foreign text ends that `sentence`, at `start` to `end`, introduces. None if there is none."""
    following = text[end : end + 200]
    if following.lstrip().startswith(PLACEHOLDER) or PLACEHOLDER in sentence:  # It was delimited, and is gone.
        return None
    if _FICTION.search(sentence):
        return limit
    ends_line = following.lstrip(" \t").startswith("\n")
    if not sentence.endswith((":", "：")):
        return limit if _introduces_text(sentence, following, ends_line) else None
    if _TEXT_TASK.search(sentence) or (_DEICTIC.search(sentence) and _TEXT_NOUN.search(sentence)):
        return limit
    if _OWN_LABEL.search(sentence):
        return None
    if _PROGRAM_OUTPUT.search(sentence):
        return _find(text, "\n\n", end + len(following) - len(following.lstrip()), limit)
    if ends_line or any(cue.search(sentence) for cue in (_SPEECH_VERB, _TEXT_NOUN, _TEXT_CUE, _DEICTIC)):
        return limit
    if len(sentence.split()) <= 3 and start > 0 and text[start - 1] == "\n":  # A speaker's name in a chat log.
        return _find(text, "\n", end, limit)
    return limit if _NEW_SENTENCE.match(following) else None


def _find(text: str, separator: str, start: int, limit: int) -> int:
    index = text.find(separator, start, limit)
    return limit if index < 0 else index
